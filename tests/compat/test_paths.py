"""vLLM's import paths, at run time and for a type checker."""

import importlib
import importlib.util
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import spanwise
from spanwise.compat.paths import EXPORTS, TYPED, exports_source

PACKAGE = Path(spanwise.__file__).parent
RELEASED = {
    "engine.arg_utils": "AsyncEngineArgs EngineArgs",
    "engine.async_llm_engine": "AsyncLLM AsyncLLMEngine",
    "v1.engine.async_llm": "AsyncLLM",
    "entrypoints.logger": "RequestLogger",
    "entrypoints.serve.utils.request_logger": "RequestLogger",
    "sampling_params": """BeamSearchParams GuidedDecodingParams LogitsProcessor RequestOutputKind SamplingParams
        StructuredOutputsParams""",
    "beam_search": "BeamSearchOutput BeamSearchSequence",
    "inputs": "EmbedsPrompt PartsPrompt PromptType TextPrompt TokensPrompt",
    "outputs": """ClassificationOutput ClassificationRequestOutput CompletionOutput EmbeddingOutput
        EmbeddingRequestOutput PoolingOutput PoolingRequestOutput RequestOutput ScoringOutput ScoringRequestOutput""",
    "logprobs": "Logprob",
    "pooling_params": "PoolingParams",
    "config": "PoolerConfig",
    "lora.request": "LoRARequest",
}
"""Written out apart from the table, so that a name dropped from it fails a test."""

TYPED_USES = """
import spanwise.v1.engine.async_llm
from typing import assert_type
from spanwise import AsyncLLMEngine
from spanwise.engine import arg_utils

args = arg_utils.AsyncEngineArgs("model", max_num_seqs=4)
assert_type(args.max_num_seqs, int | None)
assert_type(args.gpu_memory_utilization, float)
assert_type(AsyncLLMEngine(args), spanwise.v1.engine.async_llm.AsyncLLM)
arg_utils.EngineArgs("model", max_num_seqs="4")  # type: ignore[arg-type]
spanwise.v1.engine.async_llm.AsyncLLM.no_such_method  # type: ignore[attr-defined]
"""
"""Under --strict an unused ignore is an error, so the last two lines fail if a name has lost its type."""


def python(*arguments, **options):
    finished = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.mark.parametrize("path", RELEASED)
def test_released_names_import(path):
    module = importlib.import_module(f"spanwise.{path}")
    for name in RELEASED[path].split():
        assert getattr(module, name) is getattr(spanwise, name, getattr(module, name))


@pytest.mark.parametrize("path", EXPORTS)
def test_a_path_gives_the_objects_in_the_table(path):
    assert importlib.util.find_spec(f"spanwise.{path}").name == f"spanwise.{path}"
    module = importlib.import_module(f"spanwise.{path}")
    assert {name: getattr(module, name) for name in module.__all__} == {
        name: pkgutil.resolve_name(target) for name, target in EXPORTS[path].items()
    }
    assert importlib.reload(module) is module


def test_each_form_of_import_works_in_a_new_process():
    code = """
import importlib.util
assert importlib.util.find_spec("spanwise.entrypoints.serve.utils.request_logger")
assert importlib.util.find_spec("spanwise.v1.engine.absent") is None
import spanwise.engine.arg_utils
from spanwise.entrypoints.openai import api_server
from spanwise import v1
assert spanwise.engine.arg_utils.EngineArgs is spanwise.EngineArgs
"""
    python("-c", code)


def test_the_api_server_module_is_the_serve_command():
    assert python("-m", "spanwise.entrypoints.openai.api_server", "--help").startswith("usage: spanwise serve")


def test_the_stubs_agree_with_the_table():
    stubs = {
        ".".join(stub.relative_to(PACKAGE.parent).with_suffix("").parts): stub.read_text()
        for stub in PACKAGE.rglob("*.pyi")
    }
    assert stubs == {f"spanwise.{path}": exports_source(EXPORTS[path]) for path in TYPED}


def test_a_users_script_type_checks(tmp_path):
    """Against the installed package. Other libraries are skipped, as reading PyTorch's types takes a minute."""
    imports = [
        f"from spanwise.{path} import {name} as name_{number}_{name}"
        for number, (path, names) in enumerate(RELEASED.items())
        for name in names.split()
    ]
    imports += [f"from spanwise import {name} as top_{name}" for name in spanwise.__all__]
    (tmp_path / "script.py").write_text("\n".join(imports) + TYPED_USES)
    (tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = skip\n[mypy-spanwise.*]\nfollow_imports = silent\n")
    python("-m", "mypy", "--strict", "--config-file=mypy.ini", "script.py", cwd=tmp_path)
