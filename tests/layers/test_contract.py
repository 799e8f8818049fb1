"""What a model may do with its buffers, and what is recorded anew."""

import gc
import weakref

import numpy as np
import pytest
import torch

from spanwise.kernels.cpu.backend import CpuKernels
from spanwise.layers.norm import RmsNorm
from tests.support.adapters import save_adapter
from tests.support.tiny import greedy, load, random_ids, run, trace

IDS = random_ids(20)


@pytest.mark.parametrize("options", [{}, {"enforce_eager": True}], ids=["recorded", "eager"])
@pytest.mark.parametrize(
    "stray",
    [
        lambda x: x * 2,
        lambda x: 1 + x,
        lambda x: x[:, :4],
        np.tanh,
        np.asarray,
        lambda x: np.ones(72) * x,
        lambda x: torch.ones(72) * x,
        torch.tanh,
    ],
)
def test_stray_arithmetic_in_a_model_raises(folder, monkeypatch, options, stray):
    norm = RmsNorm.__call__
    monkeypatch.setattr(RmsNorm, "__call__", lambda self, x: norm(self, stray(x)))
    with pytest.raises(TypeError, match="Buffer"):
        run(load(folder, **options), IDS, greedy(1))


@pytest.mark.native
def test_a_recorded_pass_cannot_read_its_buffers(folder, monkeypatch):
    monkeypatch.setattr(RmsNorm, "__call__", lambda self, x: self._kernels.upload(self._kernels.download(x) * 2))
    with pytest.raises(TypeError, match="cannot read"):
        run(load(folder), IDS, greedy(1))


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], CpuKernels.compile
    monkeypatch.setattr(CpuKernels, "compile", lambda *arguments: made.append(1) or record(*arguments))
    return made


@pytest.mark.native
def test_a_pass_is_recorded_once_for_each_set_of_taps(llm, recordings):
    for layers in ([1], None, [1], [0, 2], None, [2, 0]):
        run(llm, IDS, greedy(2, hidden_states="all", hidden_layers=layers))
    assert len(recordings) == 3


@pytest.mark.native
def test_rotating_through_32_adapters_records_nothing_anew(folder, reference, tmp_path, recordings):
    adapters = [save_adapter(reference, tmp_path / str(at), seed=at, r=2 + at % 5)[0] for at in range(32)]
    llm, params = load(folder, enable_prefix_caching=False), greedy(2, logprobs=0)
    alone = [trace(run(llm, IDS, params, lora_request=adapter)) for adapter in adapters]
    assert len(set(map(repr, alone))) == 32
    for first in range(0, 64, 5):
        picked = [(first + at * 3) % 32 for at in range(6)]
        results = llm.generate([IDS] * 6, params, lora_request=[adapters[at] for at in picked], use_tqdm=False)
        assert list(map(trace, results)) == [alone[at] for at in picked]
    assert len(recordings) == 1

    counts = []
    for _ in range(2):  # the slots double until they hold one step's adapters, and then stay
        assert list(map(trace, llm.generate([IDS] * 32, params, lora_request=adapters, use_tqdm=False))) == alone
        counts.append(len(recordings))
    assert counts == [3, 3]


def test_closing_frees_the_weights_that_an_adapter_changed(folder, reference, tmp_path):
    adapter = save_adapter(reference, tmp_path)[0]
    gc.disable()
    try:
        with load(folder) as llm:
            run(llm, IDS, greedy(1), lora_request=adapter)
            matrices = list(map(weakref.ref, llm._engine.runner.loaded.registry.matrices))
        assert not any(matrix() for matrix in matrices)
    finally:
        gc.enable()
