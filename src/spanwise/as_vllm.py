"""Runs programs that import vllm on Spanwise, unedited. It installs nothing.

    python -m spanwise.as_vllm SCRIPT [arguments]
    python -m spanwise.as_vllm -m MODULE [arguments]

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
    program, *rest = arguments
    if not (program.startswith("-") or os.path.exists(program)):
        program = shutil.which(program) or program  # a library's command, such as lm_eval
    own = sys.orig_argv[1 : -len(arguments)]  # the interpreter's flags, and then this module
    flags = own[:-2] if own[-2:-1] == ["-m"] else own[:-1]
    _put_on_path()
    os.execv(sys.executable, [sys.executable, *flags, program, *rest])


if __name__ == "__main__":
    _run(sys.argv[1:])
else:
    _put_on_path()
