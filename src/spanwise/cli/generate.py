"""Complete prompts, as one batch."""

import argparse
import dataclasses
import json
import sys

from spanwise.cli.flags import add_engine_flags, engine_options
from spanwise.cli.sampling_flags import add_sampling_flags, sampling_options
from spanwise.core.errors import InvalidInputError

USAGE = "MODEL [PROMPT ...] [options]"
DEFAULT_MAX_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="with none, standard input is the prompt")
    parser.add_argument("-p", "--prompt", action="append", default=[], help="a prompt, as a flag")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each prompt")
    add_sampling_flags(parser)


def run(options: argparse.Namespace) -> None:
    sampling = sampling_options(options, max_tokens=DEFAULT_MAX_TOKENS)
    if options.model and options.named_model is not None:  # with --model, every positional is a prompt
        options.prompts, options.named_model = [options.named_model, *options.prompts], None
    engine, prompts = engine_options(options), options.prompts + options.prompt
    if not prompts and sys.stdin.isatty():
        raise InvalidInputError('Give a prompt after the model, such as "Once upon a time".', "prompt")
    prompts = prompts or [sys.stdin.read()]

    from spanwise.llm import LLM

    with LLM(**engine) as llm:
        params = dataclasses.replace(llm.get_default_sampling_params(), **sampling)
        results = llm.generate(prompts, params, use_tqdm=len(prompts) > 1)
    for index, result in enumerate(results):
        output = result.outputs[0]
        if options.json:
            record = {"text": output.text, "token_ids": output.token_ids, "finish_reason": output.finish_reason}
            print(json.dumps({"prompt": result.prompt, **record}, ensure_ascii=False))
        else:
            print("\n" * bool(index) + f"{result.prompt}{output.text}")
