"""Installs the committed tree as a user would, each time into a new environment outside the checkout.

The kernels are compiled three times, and packages come from pip's index, so this takes many minutes.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
import requests
from packaging.requirements import Requirement

from spanwise.kernels.cpu.library import runnable_libraries
from tests.prompts.test_sentencepiece import train
from tests.support.gguf_files import write_llama
from tests.support.serving import CHAT, COMPLETE, serve
from tests.support.tiny import SMOL, greedy, load, run

pytestmark = [pytest.mark.slow, pytest.mark.native]

ROOT = Path(__file__).parents[1]
PROMPT = "The capital of France is"
INHERITED = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "SPANWISE_"))}


def call(*command, cwd, status=0, **variables):
    finished = subprocess.run(
        list(map(str, command)), cwd=cwd, env=INHERITED | variables, capture_output=True, text=True
    )
    assert finished.returncode == status, finished.stdout + finished.stderr
    return finished


class Environment:
    def __init__(self, path):
        self.path, self.bin = path, path / "bin"
        call(sys.executable, "-m", "venv", path, cwd=path.parent)

    def run(self, program, *arguments, **options):
        return call(self.bin / program, *arguments, cwd=self.path, **options)

    def install(self, *arguments, **variables):
        self.run("pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", *arguments, **variables)
        return self

    def assert_generates(self, model, under=(), **variables):
        """With nothing but the environment on the path, so with no compiler."""
        command = [self.bin / "spanwise", "generate", model, PROMPT, "--temperature=0", "--max-tokens=8", "--json"]
        command += ["--ignore-eos", "--dtype=float32"]
        finished = call(*under, "env", f"PATH={self.bin}", *command, cwd=self.path, **variables)
        assert f"on {next(iter(runnable_libraries()))} kernels" in finished.stderr
        with load(model) as llm:
            assert json.loads(finished.stdout)["text"] == run(llm, PROMPT, greedy(8)).outputs[0].text


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("tools")).install("build", "auditwheel", "patchelf")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    call("git", "clone", "--quiet", ROOT, path := tmp_path_factory.mktemp("clone"), cwd=ROOT)
    return path


def built(kind, tools, clone):
    tools.run("python", "-m", "build", f"--{kind}", "--outdir", folder := tools.path / kind, clone)
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def wheel(tools, clone):
    options = ["--wheel-dir", folder := tools.path / "repaired"]
    path = os.pathsep.join([str(tools.bin), os.environ["PATH"]])
    tools.run("auditwheel", "repair", *options, built("wheel", tools, clone), PATH=path)
    (repaired,) = folder.iterdir()
    return repaired


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("from-wheel"))
    return environment.install("--only-binary=:all:", wheel, PATH=str(environment.bin))


def test_the_wheel_is_portable_and_whole(wheel, clone):
    assert "-py3-none-manylinux" in wheel.name
    names = set(zipfile.ZipFile(wheel).namelist())
    assert names >= {"spanwise/py.typed", "spanwise/server/playground/static/index.html"}
    assert names >= set(call("git", "ls-files", cwd=clone / "src").stdout.splitlines())
    libraries = {name for name in names if ".so" in Path(name).suffixes}
    assert libraries >= {f"spanwise/kernels/cpu/lib{name}.so" for name in runnable_libraries()}
    assert all(name.startswith("spanwise/kernels/cpu/") for name in libraries)


def test_the_wheel_runs_with_no_compiler(installed, folder):
    installed.assert_generates(folder)
    installed.run("python", "-c", "import spanwise.server.batch.runner, spanwise.server.run")


def test_the_wheel_serves_vllms_import_paths(installed):
    installed.run("python", "-c", "from spanwise.v1.engine.async_llm import AsyncLLM")
    usage = installed.run("python", "-m", "spanwise.entrypoints.openai.api_server", "--help").stdout
    assert usage.startswith("usage: spanwise serve")


def test_a_missing_extra_gives_the_install_command(installed, folder):
    message = installed.run("spanwise", "segment", folder, "scene.tif", "mask.tif", status=1).stderr
    assert "pip install '.[geo]'" in message
    assert "Traceback" not in message


def test_a_cached_model_needs_no_network(installed, tmp_path):
    isolated, cache = ["unshare", "--map-root-user", "--net"], {"HF_HUB_CACHE": str(tmp_path)}
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no network namespace")
    refusal = call(*isolated, installed.bin / "spanwise", "generate", SMOL, "a", cwd=tmp_path, status=1, **cache)
    assert "cannot be fetched" in refusal.stderr
    installed.assert_generates(SMOL, **cache)
    installed.assert_generates(SMOL, under=isolated, **cache)


def test_the_sdist(tools, clone, folder, tmp_path):
    sdist = built("sdist", tools, clone)
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".so", ".o"))]
    Environment(tmp_path).install(sdist).assert_generates(folder)


def test_a_git_url(clone, folder, tmp_path):
    Environment(tmp_path).install(f"git+{clone.as_uri()}").assert_generates(folder)


def lowest(*extras):
    """Pins the declared dependencies, or those of some extras, at their lower bounds. constraints.txt pins PyTorch."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [line for extra in extras for line in project["optional-dependencies"][extra]] or project["dependencies"]
    return [line.replace(">=", "==") for line in lines if Requirement(line).name != "torch"]


def test_the_lowest_versions_work(wheel, folder, reference, tokenizer, tmp_path, monkeypatch):
    environment = Environment(tmp_path / "lowest").install("--only-binary=:all:", wheel, *lowest())
    pieces = shutil.copytree(folder, tmp_path / "pieces", ignore=shutil.ignore_patterns("tokenizer*"))
    train(pieces, "llama")
    write_llama(gguf := tmp_path / "model.gguf", reference, tokenizer)
    for model in (folder, pieces, gguf):
        environment.assert_generates(model)
    environment.assert_generates(SMOL, HF_HUB_CACHE=str(tmp_path / "hub"))

    (config := tmp_path / "serve.yaml").write_text("served-model-name: lowest")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(environment.bin / "python"))
        with serve(folder, "--config", config, env=INHERITED) as server:
            shape = {"type": "json_schema", "json_schema": {"schema": {"const": [1]}}}
            blanks = dict.fromkeys(tokenizer.encode(" \n\t", add_special_tokens=False), 50)
            messages = [{"role": "user", "content": "Hi"}]
            reply = server.post(CHAT, messages=messages, response_format=shape, logit_bias=blanks, max_tokens=99)
            assert (reply["model"], json.loads(reply["choices"][0]["message"]["content"])) == ("lowest", [1])
            assert server.stream(COMPLETE, prompt="a", max_tokens=2)[-1]["choices"][0]["finish_reason"]
            assert len(server.post("/v1/embeddings", input=["a", "b"])["data"]) == 2
            assert all(requests.get(server.url + path).ok for path in ("/docs", "/openapi.json", "/metrics"))

    # Ray needs newer releases of some of those, which pip now brings in.
    for_the_tests = ["pytest", "pytest-xdist", "hypothesis", "openai", "psutil>=6"]
    environment.install(*lowest("ray", "geo", "transformers"), *for_the_tests)
    call(environment.bin / "pytest", "-p", "no:cacheprovider", "tests/ray", cwd=ROOT)
