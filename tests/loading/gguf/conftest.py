import functools

import pytest

from tests.support.gguf_files import write_llama


@pytest.fixture(scope="session")
def file(tmp_path_factory, reference, tokenizer):
    """The tiny Llama, with its tokenizer."""
    return write_llama(tmp_path_factory.mktemp("gguf") / "tiny.gguf", reference, tokenizer)


@pytest.fixture
def variant(tmp_path, reference, tokenizer):
    """Writes it again, with other metadata and tensors."""
    return functools.partial(write_llama, tmp_path / "variant.gguf", reference, tokenizer)
