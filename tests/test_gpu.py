"""Each kind of model on a real GPU: against Transformers in float32, and against itself at the default precision."""

import functools

import pytest
import torch

from spanwise import LLM
from tests.models.test_families import LFM2
from tests.models.test_qwen3_5 import save_with_memory
from tests.support import families, gemma, tiny
from tests.support.matrix import Matrix
from tests.support.quantised import save_mxfp4

pytestmark = pytest.mark.gpu

MODELS = {
    "llama": functools.partial(tiny.save_model, dtype=torch.bfloat16),
    "qwen3.5": functools.partial(save_with_memory, family="qwen3_5_moe_text"),
    "gpt-oss": save_mxfp4,
    "gemma4": functools.partial(gemma.save_text, size="E2B", dtype=torch.bfloat16),
    "lfm2": functools.partial(families.save, model_type="lfm2", **LFM2),
}


@pytest.fixture(autouse=True)
def no_kernel_fails_its_check(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if "on this GPU" in record.getMessage()] == []


@pytest.mark.parametrize("name", MODELS)
def test_a_model_equals_transformers(tmp_path, name):
    model, llm = MODELS[name](tmp_path), families.start(tmp_path)
    assert llm._engine.runner.loaded.kernels.on_gpu
    families.assert_equals_reference(llm, model)


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in MODELS), ("llama", {"quantization": "int4", "kv_cache_dtype": "int8"})],
    ids=[*MODELS, "quantised"],
)
def test_no_bit_changes_under_any_pressure(tmp_path, monkeypatch, name, options):
    MODELS[name](tmp_path)
    monkeypatch.setattr(families, "load", functools.partial(tiny.load, dtype="auto", **options))
    matrix = Matrix(tmp_path)
    for condition in ("preempted", "n-gram", "eager"):
        matrix.check(condition)


def test_new_weights_reach_the_graphs_and_outlast_sleep(tmp_path):
    tiny.save_model(tmp_path / "old")
    model = tiny.save_model(tmp_path / "new", initializer_range=0.1)
    with LLM(tmp_path / "old", dtype="float32", skip_tokenizer_init=True, kv_cache_memory_bytes=1 << 30) as llm:
        tiny.run(llm, families.IDS, tiny.greedy(4))
        llm.load_weights((name, tensor.cuda()) for name, tensor in model.named_parameters())
        families.assert_equals_reference(llm, model)
        awake = torch.cuda.memory_reserved()
        llm.sleep()
        assert awake - torch.cuda.memory_reserved() >= 1 << 30
        llm.wake_up()
        families.assert_equals_reference(llm, model)
