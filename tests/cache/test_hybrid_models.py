"""Recurrent state and sliding windows under every feature and pressure, against a plain engine with no cache."""

import pytest

from tests.models.test_families import GEMMA, LFM2
from tests.support import families
from tests.support.matrix import CONDITIONS, IDS, Matrix
from tests.support.tiny import greedy, run, tokens, trace

pytestmark = pytest.mark.native

MODELS = {
    "lfm2": ("lfm2", LFM2),
    "only convolutions": ("lfm2", LFM2 | {"layer_types": ["conv"] * 3, "conv_L_cache": 7}),
    "gemma": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "sliding_window_pattern": 6}),
    "only windows": ("mistral", {"sliding_window": 19}),
}


@pytest.fixture(scope="module", params=MODELS)
def matrix(request, tmp_path_factory):
    family, config = MODELS[request.param]
    families.save(folder := tmp_path_factory.mktemp("hybrid"), family, **config)
    return Matrix(folder)


@pytest.mark.parametrize("condition", CONDITIONS)
def test_no_bit_changes(matrix, condition):
    assert len(matrix.check(condition)._engine.capacity.layout.groups) > 1


def test_a_next_turn_computes_only_what_is_new(matrix):
    llm, params, conversation = families.start(matrix.checkpoint), greedy(30, logprobs=0), IDS[:50]
    for turn in range(3):
        result = run(llm, conversation, params)
        assert trace(result) == trace(run(matrix.plain, conversation, params))
        assert result.num_cached_tokens == (turn and (len(conversation) - 10) // 16 * 16)
        conversation = conversation + tokens(result) + IDS[:9]
