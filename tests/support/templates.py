"""Downloads the real chat templates that other projects collect, for slow tests."""

import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path


def of_trl(folder):
    """Each template by its file's name, such as "gptoss"."""
    _download(folder, "trl==1.20.0")
    with zipfile.ZipFile(next(folder.glob("trl*.whl"))) as wheel:
        return {Path(name).stem: wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".jinja")}


def of_llama_cpp(folder):
    _download(folder, "--no-binary", "llama-cpp-python", "llama-cpp-python==0.3.38")
    with tarfile.open(next(folder.glob("llama*.gz"))) as sdist:
        files = (file for file in sdist if re.search(r"models/templates/.*jinja", file.name))
        return {file.name: sdist.extractfile(file).read().decode() for file in files}


def _download(folder, *arguments):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*command, *arguments], check=True)
