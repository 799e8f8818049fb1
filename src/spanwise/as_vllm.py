"""Runs programs that import vllm on Spanwise, unedited. It installs nothing.

    python -m spanwise.as_vllm SCRIPT [arguments]
    python -m spanwise.as_vllm -m MODULE [arguments]
    python -m spanwise.as_vllm COMMAND [arguments]

In a notebook, `import spanwise.as_vllm` before anything that imports vllm.
"""

import os
import shutil
import sys
from pathlib import Path

from spanwise import __version__
from spanwise.compat.version import VERSION
from spanwise.utils.logs import logger

SITE = str(Path(__file__).with_name("compat") / "site")
"""Holds a package and a distribution that are named vllm. Children find it through PYTHONPATH."""
MAX_SHEBANG_BYTES = 512


def _put_on_path() -> None:
    if (loaded := sys.modules.get("vllm")) is not None and not str(loaded.__file__).startswith(SITE):
        raise ImportError(
            f"vllm is already imported, from {loaded.__file__}: restart, and import spanwise.as_vllm first."
        )
    inherited = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if inherited[:1] != [SITE]:
        os.environ["PYTHONPATH"] = os.pathsep.join([SITE, *inherited])
        logger.info("In this process and its children, vllm %s is Spanwise %s.", VERSION, __version__)
    sys.path.insert(0, SITE)


def _run(arguments: list[str]) -> None:
    """Starts Python anew, so that the program is `__main__` in every respect."""
    if arguments[:1] in ([], ["-h"], ["--help"]):
        print(__doc__)
        sys.exit(0 if arguments else 2)
    if sys.flags.ignore_environment:
        sys.exit("spanwise.as_vllm works through PYTHONPATH: run it without -I and -E.")
    _put_on_path()
    program, *rest = ["-m", "vllm.entrypoints.cli.main", *arguments[1:]] if arguments[0] == "vllm" else arguments
    is_script = program.endswith(".py") or (os.path.exists(program) and os.sep not in program)
    if not (is_script or program.startswith("-")) and (command := shutil.which(program)):
        if not _is_python_script(command):  # such as bash or python itself, whose children are what import vllm
            os.execv(command, arguments)
        program = command
    folder = Path.cwd() if program.startswith("-") else Path(program).resolve().parent
    if not sys.flags.safe_path and any(path.is_file() for path in (folder / "vllm.py", folder / "vllm/__init__.py")):
        sys.exit(f"Python would import the vllm in {folder}, and not Spanwise: run it from elsewhere, or with -P.")
    os.execv(sys.executable, [sys.executable, *_interpreter_flags(len(arguments)), program, *rest])


def _is_python_script(path: str) -> bool:
    with open(path, "rb") as file:
        return (line := file.readline(MAX_SHEBANG_BYTES)).startswith(b"#!") and b"python" in line


def _interpreter_flags(argument_count: int) -> list[str]:
    """Python's own flags, before this module's name, without the -m (which may end a run, as in -um)."""
    *flags, module = sys.orig_argv[1:-argument_count]
    if module.startswith("-"):  # as in -mspanwise.as_vllm
        flags.append(module.partition("m")[0] + "m")
    if flags and flags[-1].endswith("m"):  # and not if this file was named by its path
        flags[-1] = flags[-1].removesuffix("m")
    return [flag for flag in flags if flag != "-"]


if __name__ == "__main__":
    _run(sys.argv[1:])
else:
    _put_on_path()
