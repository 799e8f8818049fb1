"""Qwen3.5 and Qwen3-Next against Transformers, and their recurrent state under every feature."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from spanwise.kernels.dtypes import BFLOAT16, FLOAT32
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.weights import Weights
from spanwise.loading.checkpoint import DummyCheckpoint
from spanwise.loading.loader import load_model
from spanwise.models.renaming import unstacked
from spanwise.options import EngineArgs
from tests.support import families, qwen_vl
from tests.support.families import save, start
from tests.support.matrix import FOR_A_FAMILY, Matrix
from tests.support.tiny import greedy, random_ids, reference_scores, run, tokens, trace

DELTA_NET = {
    **{"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    **{"head_dim": 32, "linear_key_head_dim": 24, "linear_value_head_dim": 40},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
}
EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 24,
}
FAMILIES = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS,
    "qwen3_next": DELTA_NET | EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False, "linear_conv_kernel_dim": 3},
}
ATTENTION = r".*_attn\.\w*proj\w*"


def save_with_memory(folder, family, **options):
    """Transformers starts with decays that forget everything at once, which would hide a wrong state."""
    model = save(folder, family, **FAMILIES[family])
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-5, 0)
    model.save_pretrained(folder, **options)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_each_equals_the_reference(tmp_path, on_threads, family):
    model = save_with_memory(tmp_path, family)
    families.assert_equals_reference(llm := start(tmp_path, model_impl="spanwise"), model)
    families.assert_int8_stays_close(tmp_path, model)
    families.assert_is_split(tmp_path, model)
    families.assert_takes_an_adapter(llm, model, tmp_path, "all-linear" if family == "qwen3_5_text" else ATTENTION)


def test_the_published_form_of_a_config(tmp_path):
    model = save_with_memory(tmp_path, "qwen3_5_moe_text", save_original_format=False)
    rotary = {"rope_theta": 10000, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    extras = {"full_attention_interval": 2, "attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    families.edit_config(tmp_path, "layer_types", "partial_rotary_factor", rope_parameters=rotary, **extras)
    families.assert_equals_reference(start(tmp_path), model)


def test_a_fine_tune_with_a_repeated_prefix_as_a_language_model_only(tmp_path):
    model, path = qwen_vl.save(tmp_path, "qwen3_5"), tmp_path / "model.safetensors"
    tensors = {name.replace("language_model.", "language_model." * 3): own for name, own in load_file(path).items()}
    save_file({name: own.clone() for name, own in tensors.items()}, path)
    llm = start(tmp_path, language_model_only=True)
    assert families.scores(llm) == pytest.approx(reference_scores(model, families.IDS), abs=5e-4)
    assert load_model(EngineArgs(str(tmp_path))).model.tower
    assert not load_model(EngineArgs(str(tmp_path), language_model_only=True)).model.tower


def test_dummy_weights_have_the_type_in_the_text_config():
    config = {"text_config": {"dtype": "bfloat16"}}
    assert DummyCheckpoint(config).find("weight", (2, 2)).dtype == BFLOAT16
    assert DummyCheckpoint(config | {"dtype": ["nonsense"]}).find("weight", (2, 2)).dtype == FLOAT32


def test_a_stack_of_experts_is_let_go_of_with_each_expert():
    """Or else the file's pages for every layer's first stack would stay until the second stacks were packed."""
    made = []

    def read():
        made.append(weakref.ref(stack := np.zeros((2, 4, 4), np.float32)))
        return stack

    source = SimpleNamespace(find=lambda name, shape: LazyTensor(shape, FLOAT32, read))
    experts = unstacked(Weights(None, source), 2, {"weight": "stack"})
    first, _second = (experts.get(f"{index}.weight", 4, 4) for index in range(2))
    first.read()
    assert made[0]() is None


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    save_with_memory(folder := tmp_path_factory.mktemp("qwen3_5"), "qwen3_5_moe_text")
    return Matrix(folder)


@pytest.mark.native
@pytest.mark.parametrize("condition", FOR_A_FAMILY)
def test_no_bit_changes(matrix, condition):
    matrix.check(condition)


@pytest.mark.native
@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_each_of_ten_turns_computes_what_is_new_and_at_most_two_blocks(matrix, drops_reasoning):
    """As in Qwen's template, a prompt ends by opening the reasoning, which a user's next message removes."""
    llm = start(matrix.checkpoint, kv_cache_memory_bytes=6 << 20, max_model_len=700)
    cold = start(matrix.checkpoint, enable_prefix_caching=False, max_num_batched_tokens=256)
    params, ids, opening = greedy(25, logprobs=0), random_ids(400), [7, 8, 9]
    kept, dropped, seen = ids[:100], ids[:100], []
    for turn in range(10):
        result = run(llm, prompt := kept + opening, params)
        known = max(
            (
                next(at for at, pair in enumerate(zip(prompt, [*old, None], strict=False)) if len(set(pair)) > 1)
                for old in seen
            ),
            default=0,
        )
        assert known - 32 <= result.num_cached_tokens <= known
        seen.append(prompt + tokens(result))
        message = ids[100 + 20 * turn :][:20]
        kept, dropped = seen[-1] + message, dropped + tokens(result)[15:] + message
        if drops_reasoning and turn % 3 == 2:
            kept = dropped
    assert trace(result) == trace(run(cold, prompt, params))
    assert llm._engine.runner.cache_bytes <= 6 << 20


@pytest.mark.parametrize(
    ("family", "config", "billions"),
    [
        ("qwen3_5_text", {}, 8.95),
        pytest.param("qwen3_5_moe_text", {}, 34.66, marks=pytest.mark.slow),
        pytest.param("qwen3_next", {}, 79.67, marks=pytest.mark.slow),
    ],
)
def test_the_published_sizes(family, config, billions):
    """Qwen3.5-9B and -35B-A3B without their towers, and Qwen3-Next-80B-A3B."""
    found, expected = families.parameter_counts(family, **config)
    assert found == expected == pytest.approx(billions * 1e9, rel=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"hidden_act": "gelu"},
        {"norm_topk_prob": False},
        {"layer_types": ["sliding_attention"] * 3},
        {"linear_num_key_heads": 4},
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(matrix, change):
    with pytest.raises(ValueError, match=next(iter(change))):
        start(matrix.checkpoint, hf_overrides=change)


def test_a_classifier(tmp_path):
    model = save(tmp_path, "qwen3_next", transformers.AutoModelForSequenceClassification, **FAMILIES["qwen3_next"])
    (result,) = start(tmp_path).classify({"prompt_token_ids": families.IDS}, use_tqdm=False)
    expected = model(torch.tensor([families.IDS])).logits[0].softmax(0)
    assert result.outputs.probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_more_requests_than_there_is_room_for_states_wait_and_are_not_preempted(matrix):
    llm = start(matrix.checkpoint, kv_cache_memory_bytes=2 << 20, max_model_len=64, max_num_batched_tokens=64)
    llm.generate([random_ids(20 + at)[at:] for at in range(40)], greedy(11), use_tqdm=False)
    capacity = llm._engine.capacity
    assert 6 < capacity.blocks // capacity.layout.state_blocks[1] < 40
    assert llm._engine.scheduler.preemptions == 0
