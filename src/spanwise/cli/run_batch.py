"""Answer a file of requests in OpenAI's batch format. Run it again to resume."""

import argparse
from pathlib import Path

from spanwise.cli.options import add_engine_flags, add_fields, engine_options, field_names, given
from spanwise.cli.serve import HELP
from spanwise.options import EngineArgs
from spanwise.server.options import ServerArgs

USAGE = "MODEL -i FILE -o FILE [options]"
SOME_LINES_FAILED = 3
SERVE_ONLY = {
    *("host", "port", "root_path", "api_key", "max_queued_requests", "client_timeout", "shutdown_timeout"),
    *("allowed_origins", "allowed_methods", "allowed_headers", "allow_credentials"),
    *("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"),
    *("disable_uvicorn_access_log", "uvicorn_log_level"),
    *("allow_runtime_lora_updating", "enable_tokenizer_info_endpoint"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input-file", type=Path, required=True, metavar="FILE", help="one request on each line")
    add("-o", "--output-file", type=Path, required=True, metavar="FILE", help="gets the results, in the same order")
    add("--overwrite", action="store_true", help="start afresh, and replace whatever the output file holds")
    names = [name for name in field_names(ServerArgs) if name not in SERVE_ONLY]
    add_fields(parser, "requests (as for serve)", ServerArgs, names, HELP)
    add_engine_flags(parser, but=field_names(ServerArgs))
    parser.epilog = f"The exit status is {SOME_LINES_FAILED} if every line has its result, but some are errors."


def run(options: argparse.Namespace) -> int:
    engine = {name: value for name, value in engine_options(options).items() if name != "logits_processors"}
    engine_args, args = EngineArgs(**engine), ServerArgs(**given(options, field_names(ServerArgs)))

    from spanwise.server.batch.runner import run_batch

    failures = run_batch(engine_args, args, options.input_file, options.output_file, options.overwrite)
    return SOME_LINES_FAILED if failures else 0
