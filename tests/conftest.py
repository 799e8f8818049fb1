import pytest
import tiny
import transformers
from hypothesis import settings

from spanwise.kernels.cpu.library import runnable_libraries

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("native") and not runnable_libraries():
        pytest.skip("no native kernels were built for this CPU")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny")
    tiny.save_model(path)
    tiny.save_tokenizer(path, tiny.byte_level_tokenizer())
    return path


@pytest.fixture(scope="session")
def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


@pytest.fixture(scope="session")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def llm(folder):
    """A new engine on the tiny model. Whatever the test did, it must end idle and usable."""
    with tiny.load(folder) as engine:
        yield engine
        assert tiny.held_blocks(engine) == 0
        assert len(tiny.tokens(tiny.run(engine, "ok", tiny.greedy(2)))) == 2
