"""Parses the command line. Commands import the engine only when they run, so that --help is instant."""

import argparse
import os
import sys

from spanwise import __version__
from spanwise.cli import bench, bench_serve, chat, generate, run_batch, segment, serve
from spanwise.cli.options import with_dashes
from spanwise.core.errors import CheckpointError, InvalidInputError

COMMANDS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "run-batch": run_batch,
    "segment": segment,
    "bench": bench,
    "bench serve": bench_serve,
}


def main(arguments: list[str] | None = None) -> int:
    arguments = with_dashes(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="spanwise", description="Runs language models, fast, on any input.")
    parser.add_argument("--version", action="version", version=f"spanwise {__version__}")
    listing = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        listing.add_parser(name, help=module.__doc__, add_help=False)
    words = 2 if " ".join(arguments[:2]) in COMMANDS else 1
    name = parser.parse_args([" ".join(arguments[:words])] if arguments else []).command

    command = COMMANDS[name]
    parser = argparse.ArgumentParser(
        prog=f"spanwise {name}", usage=f"%(prog)s {command.USAGE}", description=command.__doc__, allow_abbrev=False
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
