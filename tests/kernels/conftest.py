import pytest
import torch

from spanwise.kernels import memory
from spanwise.kernels.cpu import backend
from spanwise.kernels.cpu.backend import CpuKernels
from spanwise.kernels.cpu.library import FASTEST_FIRST, runnable_libraries
from tests.support.emulation import RemoteLibrary, emulated_library
from tests.support.emulation.building import VARIANTS
from tests.support.kernels import OnTensors


@pytest.fixture(scope="module")
def libraries():
    found = {}
    yield (
        lambda name: found.get(name) or found.setdefault(name, runnable_libraries().get(name) or emulated_library(name))
    )
    for library in found.values():
        if isinstance(library, RemoteLibrary):
            library.process.communicate()


@pytest.fixture(params=[name for name in FASTEST_FIRST if name not in VARIANTS])
def kernels(request, libraries, monkeypatch):
    """One native set of each vector width. `every_set` adds those that differ by an instruction."""
    monkeypatch.setattr(memory, "SLAB_BYTES", 0)  # an emulator is sent whole buffers
    monkeypatch.setattr(backend, "PARTIAL_FLOATS", 1 << 12)
    torch.manual_seed(0)
    return OnTensors(CpuKernels(libraries(request.param), threads=2, allow_low_precision=False))
