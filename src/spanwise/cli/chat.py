"""Chat with a model in the terminal."""

import argparse
import sys
from pathlib import Path

from spanwise.cli.flags import add_engine_flags, engine_options
from spanwise.cli.sampling_flags import add_sampling_flags, sampling_options
from spanwise.core.errors import InvalidInputError
from spanwise.options import EngineArgs
from spanwise.sampling_params import RequestOutputKind, SamplingParams

USAGE = "MODEL [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", "--system-prompt", metavar="TEXT", help="the system message")
    parser.add_argument(
        "--image", type=Path, action="append", default=[], metavar="FILE", help="show it with the first message"
    )
    parser.add_argument("-q", "--quick", metavar="TEXT", help="answer this one message and exit")
    add_sampling_flags(parser)
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> None:
    sampling = sampling_options(options, max_tokens=None, output_kind=RequestOutputKind.DELTA)
    try:
        images = [path.read_bytes() for path in options.image]
    except OSError as error:
        raise InvalidInputError(f"--image cannot be read ({error}): check the path.", "image") from None

    from spanwise.cli.chat_session import ChatSession
    from spanwise.engine.engine import Engine

    engine = Engine(EngineArgs(**engine_options(options)))
    chat = ChatSession(engine, SamplingParams(**engine.input_processor.defaults | sampling), options.system, images)
    if options.quick is None and sys.stdin.isatty():
        from spanwise.cli.chat_prompt import converse_in_terminal

        return converse_in_terminal(chat)
    # Piped lines are data, so one that starts with a slash is sent like any other.
    for line in filter(None, map(str.strip, sys.stdin)) if options.quick is None else [options.quick]:
        if line == "/clear":
            chat.clear()
        else:
            chat.ask(line)
