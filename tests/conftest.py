"""Fixtures, and how the suite runs. PyTorch is imported late, since xdist's controller has no use for it."""

import os
import signal
from types import SimpleNamespace

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

LONGEST_FIRST = [
    *("ray", "kernels", "device", "triton", "real_model", "pooling", "distributed", "hybrid_models", "chat_apis"),
    *("server", "heavy_use", "server_pooling", "families", "vision", "playground", "operation", "matrix", "soak"),
    *("formats", "batch", "agents", "fuzzing", "several_models"),
]


def pytest_configure(config):
    """Each worker keeps to one thread, as it has one core. Tests of threads set SPANWISE_NUM_THREADS, which wins."""
    if config.getoption("numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = "1"
    if config.getoption("markexpr") != "gpu":  # the other tests are of the CPU, and device="auto" would leave it
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored


def pytest_collection_modifyitems(items):
    """So that no worker starts a long file while the other runs out of work."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        places = {f"test_{name}": place for place, name in enumerate(LONGEST_FIRST)}
        items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_runtest_setup(item):
    import torch

    from spanwise.kernels.cpu.library import runnable_libraries

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and `make test-gpu`")
    if item.get_closest_marker("native") and not runnable_libraries():
        pytest.skip("no native kernels were built for this CPU")


def without_skipping(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("SPANWISE_TEST_ALL") == "1":
        report.outcome, report.longrepr = "failed", f"SPANWISE_TEST_ALL=1 allows no skip. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return without_skipping((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else without_skipping(report)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    from tests.support import tiny

    path = tmp_path_factory.mktemp("tiny")
    tiny.save_model(path)
    tiny.save_tokenizer(path, tiny.byte_level_tokenizer())
    return path


@pytest.fixture(scope="session")
def reference(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


@pytest.fixture(scope="session")
def tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def llm(folder):
    """A new engine on the tiny model. Whatever the test did, it must end idle and usable."""
    from tests.support import tiny

    with tiny.load(folder) as engine:
        yield engine
        assert tiny.held_blocks(engine) == 0
        assert len(tiny.tokens(tiny.run(engine, "ok", tiny.greedy(2)))) == 2


@pytest.fixture
def on_threads(monkeypatch):
    """Engines with a `tensor_parallel_size` run their ranks on threads."""
    import torch

    from spanwise.runner.distributed import exchange, group, worker
    from tests.support.ranks import Threads

    monkeypatch.setenv("SPANWISE_NUM_THREADS", "1")
    monkeypatch.setattr(group, "Processes", Threads)
    monkeypatch.setattr(group, "Actors", Threads)
    monkeypatch.setattr(worker, "TCPStore", lambda size: None)
    monkeypatch.setattr(worker, "distributed", SimpleNamespace(init_process_group=lambda *_, **__: None))
    monkeypatch.setattr(exchange, "distributed", None)  # until a group of threads takes its place
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
