"""An override of the rotary settings, against a checkpoint that was saved with the result."""

import json

import pytest

from spanwise.loading.rotary_overrides import with_rotary_overrides
from tests.support import families, tiny

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}
YARN, THETA = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 175}, {"rope_theta": 300.0}
SAVED = {"newer": {"rope_parameters": LLAMA3 | THETA}, "older": {"rope_scaling": LLAMA3, **THETA}}


def scores(folder, rotary, **options):
    config = json.loads((folder / "config.json").read_text())
    rest = {name: value for name, value in config.items() if not name.startswith("rope_")}
    (folder / "config.json").write_text(json.dumps(rest | rotary))
    with families.start(folder, **options) as llm:
        return families.scores(llm)


@pytest.mark.parametrize("spelling", SAVED)
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_parameters": YARN}, YARN | THETA),
        ({"rope_scaling": YARN}, YARN | THETA),
        ({"rope_scaling": None}, THETA),
        ({"rope_theta": 50.0}, LLAMA3 | {"rope_theta": 50.0}),
        ({"rope_parameters": {"factor": 2.0}}, LLAMA3 | THETA | {"factor": 2.0}),
    ],
)
def test_either_spelling_overrides_either(tmp_path, spelling, overrides, meant):
    tiny.save_model(tmp_path)
    found = scores(tmp_path, SAVED[spelling], hf_overrides=overrides)
    assert found == scores(tmp_path, {"rope_parameters": meant}) != scores(tmp_path, SAVED[spelling])


def test_a_base_reaches_the_layers_that_attend_to_everything():
    saved = {"rope_parameters": {"full_attention": THETA, "sliding_attention": THETA}}
    found = with_rotary_overrides(saved, saved | {"rope_theta": 5})["rope_parameters"]
    assert found == {"full_attention": {"rope_theta": 5}, "sliding_attention": THETA}
