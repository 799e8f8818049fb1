"""Answer a file of requests in OpenAI's batch format. Run it again to resume."""

import argparse
from pathlib import Path

from spanwise.cli.flags import add_engine_flags, add_flags, add_vllm_engine_flags, engine_options, given
from spanwise.compat import server_flags
from spanwise.options import EngineArgs
from spanwise.server.options import ServerArgs, split_options
from spanwise.utils.declarations import Option, options_of

USAGE = "MODEL -i FILE -o FILE [options]"
SOME_LINES_FAILED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input-file", type=Path, required=True, metavar="FILE", help="one request on each line")
    add("-o", "--output-file", type=Path, required=True, metavar="FILE", help="the results, in the same order")
    add("--overwrite", action="store_true", help="start afresh, and replace whatever the output file holds")
    server = options_of(ServerArgs)
    add_flags(parser, "requests (as for serve)", [option for option in server.values() if not option.serve_only])
    unused = {name: Option(name, kind) for name, kind in server_flags.UNUSED_BY_A_BATCH.items()}
    add_flags(parser, "vLLM's server", (server_flags.OPTIONS | unused).values())
    add_engine_flags(parser, exclude=server)
    add_vllm_engine_flags(parser)
    parser.epilog = f"The exit status is {SOME_LINES_FAILED} if every line has its result, but some are errors."


def run(options: argparse.Namespace) -> int:
    own = given(options, {*options_of(ServerArgs), *server_flags.OPTIONS} - server_flags.UNUSED_BY_A_BATCH.keys())
    engine, server = split_options(engine_options(options) | own)
    engine_args, args = EngineArgs(**engine), ServerArgs(**server)

    from spanwise.server.batch.runner import run_batch

    failures = run_batch(engine_args, args, options.input_file, options.output_file, options.overwrite)
    return SOME_LINES_FAILED if failures else 0
