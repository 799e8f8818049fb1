"""Gemma 4's text model against Transformers, and its per-layer embeddings under every feature."""

import functools
import mmap

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.gemma3 import modeling_gemma3

from spanwise.kernels.formats.blocks import BLOCK_TYPES
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.gathered_table import GatheredTable
from tests.support import families
from tests.support.adapters import save_trained
from tests.support.families import IDS, start
from tests.support.gemma import FULL, SLIDING, TEXTS, save_text
from tests.support.matrix import FOR_A_FAMILY, Matrix
from tests.support.tiny import greedy, reference_scores, run, trace

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
STATES = greedy(3, logprobs=0, hidden_states="all")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A checkpoint like E2B's, and its reference."""
    folder = tmp_path_factory.mktemp("gemma4")
    return folder, save_text(folder, "E2B", torch.bfloat16)


def from_rows(llm, rows, **options):
    return trace(run(llm, {"prompt_embeds": rows}, STATES, **options))


@pytest.mark.parametrize("size", ["E2B", "26B", slow("12B")])
def test_each_equals_the_reference(tmp_path, on_threads, size):
    model = save_text(tmp_path, size)
    families.assert_equals_reference(llm := start(tmp_path, model_impl="spanwise"), model)
    families.assert_int8_stays_close(tmp_path, model)
    families.assert_is_split(tmp_path, model)
    families.assert_takes_an_adapter(llm, model, tmp_path, r".*\.\w*(proj|projection|gate)")


@pytest.mark.slow
@pytest.mark.parametrize("size", ["E2B", "26B"])
def test_an_adapter_on_ranks(tmp_path, on_threads, size):
    model = save_text(tmp_path, size)
    with start(tmp_path, tensor_parallel_size=2) as llm:
        families.assert_takes_an_adapter(llm, model, tmp_path, r".*\.\w*(proj|projection|gate)")


@pytest.mark.parametrize(
    ("size", "changes"),
    [
        ("26B", {"global_head_dim": 512, "num_attention_heads": 2}),
        slow("E2B", {"num_global_key_value_heads": 1, "attention_bias": True, "tie_word_embeddings": False}),
    ],
)
def test_the_published_form_of_a_config(tmp_path, size, changes):
    """Without `attention_k_eq_v`, `num_global_key_value_heads` does not count."""
    model = save_text(tmp_path, size, **changes)
    published = {name: value for name, value in (TEXTS[size] | changes).items() if "global" in name}
    families.edit_config(tmp_path, "per_layer_config", expert_intermediate_size=None, **published)
    families.assert_equals_reference(start(tmp_path), model)


@pytest.mark.slow
def test_experts_that_are_stored_one_by_one(tmp_path):
    """As quantised checkpoints have them."""
    model, tensors = save_text(tmp_path, "26B"), load_file(tmp_path / "model.safetensors")
    for prefix in [name.removesuffix("gate_up_proj") for name in tensors if name.endswith("gate_up_proj")]:
        stacks = *tensors.pop(prefix + "gate_up_proj").chunk(2, dim=1), tensors.pop(prefix + "down_proj")
        for name, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"{prefix}{index}.{name}_proj.weight": own.clone() for index, own in enumerate(stack)}
    save_file(tensors, tmp_path / "model.safetensors")
    families.assert_equals_reference(start(tmp_path), model)


@pytest.mark.slow
def test_gemma_3_caps_scores_and_logits(tmp_path, monkeypatch):
    """Transformers reads the first cap, and does not pass it to its attention."""
    attend = functools.partial(modeling_gemma3.eager_attention_forward, softcap=0.5)
    monkeypatch.setattr(modeling_gemma3, "eager_attention_forward", attend)
    caps = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
    model = families.save(tmp_path, "gemma3_text", head_dim=16, query_pre_attn_scalar=16, **caps)
    families.assert_equals_reference(start(tmp_path), model)


def test_an_adapter_with_its_own_head_and_norms(small, tmp_path):
    folder, model = small
    request, tuned = save_trained(model, tmp_path, modules_to_save=["lm_head", "per_layer_projection_norm"])
    found = families.scores(start(folder), lora_request=request)
    assert found == pytest.approx(reference_scores(tuned, IDS), abs=5e-4)


@pytest.mark.parametrize("option", ["target_modules", slow("modules_to_save")])
def test_an_adapter_of_the_per_layer_table_is_refused(small, tmp_path, option):
    request, _ = save_trained(small[1], tmp_path, **{option: ["embed_tokens_per_layer"]})
    with pytest.raises(ValueError, match="embed_tokens_per_layer"):
        families.scores(start(small[0]), lora_request=request)


@pytest.mark.native
@pytest.mark.parametrize("quantization", [None, "int8", slow("int4")])
def test_rows_of_tokens_get_their_per_layer_embeddings(small, quantization):
    folder, ids = small[0], torch.tensor(IDS)
    own = (llm := start(folder, quantization=quantization)).embed_tokens(IDS)
    assert from_rows(llm, own) == trace(run(llm, IDS, STATES))
    extra = llm._engine.runner.loaded.model.extra_inputs
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).get_input_embeddings()(ids)
        for rows in theirs.detach(), own.to(dtype):
            assert np.array_equal(extra.of_embeddings(rows.float().numpy()), extra.of_tokens(IDS))


def test_other_rows_take_the_pad_id(small):
    (folder, model), ids = small, torch.tensor([IDS])
    rows = model.get_input_embeddings()(ids)
    rows[0, ::2, -1] += 1e-3  # past the columns that are hashed
    ids[0, ::2] = model.config.pad_token_id
    expected = model.model(inputs_embeds=rows, per_layer_inputs=model.model.get_per_layer_inputs(ids))
    (output,) = run(start(folder), {"prompt_embeds": rows[0]}, greedy(1, hidden_states="all")).outputs
    torch.testing.assert_close(output.hidden_states, expected.last_hidden_state[0], atol=5e-4, rtol=5e-4)


def test_of_equal_rows_the_lowest_id_is_found(tmp_path):
    model = save_text(tmp_path, "E2B")
    table = model.get_input_embeddings().weight
    table[[20, 30]], table[[21, 31], :-1] = table[10].clone(), table[11, :-1].clone()
    model.save_pretrained(tmp_path)
    llm = start(tmp_path)
    assert from_rows(llm, llm.embed_tokens([30, 20, 31, 21, 11])) == trace(run(llm, [10, 10, 31, 21, 11], STATES))


def test_the_per_layer_table_stays_in_the_file(small):
    llm = start(small[0])
    loaded = llm._engine.runner.loaded
    table = loaded.model.extra_inputs._table.value
    assert "_stored" not in vars(table)
    run(llm, IDS, greedy(1))
    assert isinstance(table._stored.base.base.obj, mmap.mmap)
    assert loaded.registry.unpacked_bytes < table._stored.nbytes / 2


def test_a_table_of_blocks_is_widened_by_the_row():
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.random.default_rng(0).standard_normal((9, 64), np.float32), kind)
    tensor = LazyTensor.of_blocks(BLOCK_TYPES[kind], (9, 64), lambda: blocks)
    table = GatheredTable(LazyTensor(tensor.shape, tensor.dtype, None, blocks=tensor.blocks))
    assert np.array_equal(table.rows(np.array([7, 2, 7]), 40), gguf.dequantize(blocks, kind)[[7, 2, 7], :40])


@pytest.fixture(scope="module", params=["E2B", slow("26B")])
def matrix(request, tmp_path_factory):
    save_text(folder := tmp_path_factory.mktemp("gemma4"), request.param)
    return Matrix(folder)


@pytest.mark.native
@pytest.mark.parametrize("condition", FOR_A_FAMILY)
def test_no_bit_changes(matrix, condition):
    matrix.check(condition)


@pytest.mark.native
@pytest.mark.slow
def test_drafting_with_its_int4_copy(matrix):
    llm, accepted = start(matrix.checkpoint, speculative_config={"method": "self", "disable_by_batch_size": 99}), []
    llm._engine.stat_logger.speculated = lambda drafted, right: accepted.append(right)
    assert list(map(trace, llm.generate(list(matrix.prompts), matrix.params, use_tqdm=False))) == matrix.expected
    assert sum(accepted)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ({"per_layer_config": {"1": {"head_dim": 32}}}, "num_kv_shared_layers"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "skip in per_layer_config"),
        ({"per_layer_config": {"5": {}}}, "per_layer_config"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ({"layer_types": [SLIDING, "chunked_attention", FULL] * 2}, "layer_types"),
        ({"rope_parameters": {"rope_type": "default"}}, "rope_parameters"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling"),
        ({"enable_moe_block": True}, "num_experts"),
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(small, change, named):
    with pytest.raises(ValueError, match=named):
        start(small[0], hf_overrides=change)
