"""Parses the command line. Only the chosen command is imported, and it imports the engine only when it runs."""

import argparse
import os
import sys
from importlib import import_module
from types import ModuleType

from spanwise import __version__
from spanwise.cli.spelling import with_dashes
from spanwise.core.errors import CheckpointError, InvalidInputError

COMMANDS = {
    "generate": "generate",
    "chat": "chat",
    "serve": "serve",
    "run-batch": "run_batch",
    "segment": "segment",
    "bench": "bench",
    "bench serve": "bench_serve",
}
"""Each command's module in this package, which has `USAGE`, `add_arguments(parser)` and `run(options)`."""


def main(arguments: list[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    arguments = with_dashes(sys.argv[1:] if arguments is None else arguments)
    words = 2 if " ".join(arguments[:2]) in COMMANDS else 1
    if (name := " ".join(arguments[:words])) not in COMMANDS:
        name = _top_level_parser().parse_args(arguments[:1]).command  # prints the help, the version or an error

    command = _module(name)
    parser = argparse.ArgumentParser(
        prog=f"spanwise {name}", usage=f"%(prog)s {command.USAGE}", description=command.__doc__
    )
    command.add_arguments(parser)
    try:
        return command.run(parser.parse_intermixed_args(arguments[words:])) or 0
    except (InvalidInputError, CheckpointError) as error:
        print(f"spanwise {name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _module(command: str) -> ModuleType:
    return import_module(f"spanwise.cli.{COMMANDS[command]}")


def _top_level_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="spanwise", description="Runs language models, fast, on any input.")
    parser.add_argument("--version", action="version", version=f"spanwise {__version__}")
    listing = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        listing.add_parser(name, help=_module(name).__doc__, add_help=False)
    return parser
