"""How much memory a context takes, and which layout an engine gets."""

import pytest

from spanwise.cache.capacity import plan_capacity
from spanwise.cache.specs import Full, Recurrent, Window
from spanwise.config import ModelShape
from spanwise.core.errors import InvalidInputError
from spanwise.options import EngineArgs
from spanwise.utils import machine

GIB = 1 << 30
GEMMA_27B = ModelShape(
    262208, 5376, tuple(Window(16, 128, 1024) if (at + 1) % 6 else Full(16, 128) for at in range(62)), 131072
)


@pytest.fixture(autouse=True)
def plenty(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 200 * GIB)


def plan(shape, **options):
    return plan_capacity(EngineArgs("model", **options), shape)


def test_gemma_3_27b_keeps_only_its_windows():
    capacity = plan(GEMMA_27B)
    assert capacity.max_model_len == 131072
    hidden_states = 131072 * 5376 * 4
    assert 10.4 < (capacity.blocks * capacity.layout.block_bytes - hidden_states) / GIB < 10.8
    assert sorted(layer for _, layers in capacity.layout.groups for layer in layers) == list(range(62))


def test_a_context_within_the_window_keeps_one_group():
    assert len(plan(GEMMA_27B, max_model_len=1200).layout.groups) == 1


@pytest.mark.parametrize("shape", [GEMMA_27B, ModelShape(9, 64, (Recurrent((2, 64)), Full(1, 64)), 4096)])
def test_a_number_of_blocks_holds_that_many_positions_whatever_the_groups(shape):
    assert plan(shape, num_gpu_blocks_override=256, max_model_len=4096).max_model_len == 4096


def test_a_cache_that_is_too_small_says_what_it_holds():
    length = plan(GEMMA_27B, kv_cache_memory_bytes=4 * GIB).max_model_len
    assert 30_000 < length < 40_000
    with pytest.raises(InvalidInputError, match=f"holds {length} tokens"):
        plan(GEMMA_27B, kv_cache_memory_bytes=4 * GIB, max_model_len=length + 1)
