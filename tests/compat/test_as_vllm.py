"""`spanwise.as_vllm`: where the name vllm leads, in a program and in its children."""

import importlib.metadata
import os
import subprocess
import sys

import pytest

from spanwise.compat.paths import EXPORTS, MIRRORED
from spanwise.compat.version import VERSION

SCRIPT = """
import importlib.metadata, multiprocessing, subprocess, sys

def child():
    import vllm
    print("spawned", vllm.SamplingParams.__module__, flush=True)

if __name__ == "__main__":
    print(importlib.metadata.version("vllm"), sys.argv[1:], sys.flags.dont_write_bytecode, flush=True)
    (process := multiprocessing.get_context("spawn").Process(target=child)).start()
    process.join()
    subprocess.run([sys.executable, "-c", "import vllm; print('run', vllm.__version__)"], check=True)
    sys.exit(3)
"""


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


@pytest.fixture
def with_real_vllm(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/vllm.py").write_text("__version__ = 'real'")
    return {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "cwd": tmp_path}


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_a_program_and_its_children_get_spanwise_and_one_line_says_so(tmp_path, with_real_vllm, program):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = python("-B", "-m", "spanwise.as_vllm", *program, "--flag", "-m", **with_real_vllm)
    expected = [f"{VERSION} ['--flag', '-m'] 1", "spawned spanwise.sampling_params", f"run {VERSION}"]
    assert (done.returncode, done.stdout.splitlines()) == (3, expected)
    assert [f"vllm {VERSION} is Spanwise" in line for line in done.stderr.splitlines()] == [True]


def test_a_real_vllm_is_shadowed_only_when_asked(with_real_vllm):
    assert python("-c", "import spanwise, vllm; print(vllm.__version__)", **with_real_vllm).stdout == "real\n"
    assert "vllm is already imported" in python("-c", "import vllm, spanwise.as_vllm", **with_real_vllm).stderr
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("vllm")


def test_in_a_notebook_every_path_imports_and_a_missing_one_is_named():
    imports = "".join(f"import vllm.{path}\n" for path in EXPORTS | MIRRORED)
    code = f"""
import importlib.util, spanwise.as_vllm, vllm
assert vllm.lora.request.LoRARequest and vllm.sampling_params.GuidedDecodingParams and vllm.version.__version__
{imports}
from vllm.config import PoolerConfig, VllmConfig
from vllm.lora.request import LoRARequest
assert (LoRARequest, vllm.LLMEngine) == (spanwise.LoRARequest, vllm.v1.engine.llm_engine.LLMEngine)
assert importlib.util.find_spec("vllm.assets.audio") is None
for line in "import vllm.engine.scheduler", "from vllm.config import CacheConfig", "from vllm import ModelRegistry":
    try:
        exec(line)
    except ImportError as error:
        assert line.split()[-1] in str(error)
        print("refused")
"""
    assert (done := python("-c", code)).stdout == "refused\n" * 3, done.stderr


@pytest.mark.parametrize("command", [["-m", "vllm.entrypoints.cli.main"], ["vllm"]])
def test_vllms_command_runs(command):
    done = python("-m", "spanwise.as_vllm", *command, "serve", "--help=all")
    assert done.stdout.startswith("usage: spanwise serve")


@pytest.mark.parametrize("start", [["-Om", "spanwise.as_vllm"], ["-Omspanwise.as_vllm"], ["-O", "-mspanwise.as_vllm"]])
def test_the_interpreters_flags_may_be_run_together(start):
    assert python(*start, "-c", "import sys, vllm; print(sys.flags.optimize)").stdout == "1\n"


@pytest.mark.parametrize("shell", ["sh", "/bin/sh"])
def test_any_command_runs_and_its_children_get_spanwise(shell):
    line = f"{sys.executable} -c 'import vllm; print(vllm.__version__)'"
    assert python("-m", "spanwise.as_vllm", shell, "-c", line).stdout == f"{VERSION}\n"


def test_a_vllm_beside_the_script_is_named(with_real_vllm, tmp_path):
    (tmp_path / "site/script.py").write_text("import vllm")
    done = python("-m", "spanwise.as_vllm", "site/script.py", **with_real_vllm)
    assert (done.returncode, f"would import the vllm in {tmp_path / 'site'}" in done.stderr) == (1, True)
