"""The fields of `SamplingParams` that `spanwise generate` and `spanwise chat` offer as flags."""

import argparse
from dataclasses import replace
from typing import Any

from spanwise.cli.flags import add_flags, given
from spanwise.sampling_params import SamplingParams
from spanwise.utils.declarations import options_of

SAMPLING_HELP = {
    "temperature": "0 for greedy decoding, up to 2",
    "top_p": "keep the likeliest tokens up to this cumulative probability",
    "top_k": "keep this many of the likeliest tokens",
    "min_p": "drop tokens less likely than this fraction of the likeliest",
    "max_tokens": "the most tokens to generate",
    "min_tokens": "the fewest tokens to generate",
    "stop": "end at this string; may be repeated",
    "ignore_eos": "go on past the end-of-sequence token",
    "repetition_penalty": "above 1, discourages tokens already seen",
    "presence_penalty": "subtracted from the logit of each token already generated",
    "frequency_penalty": "subtracted from a token's logit for each time that it was generated",
}


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags. Their help shows no defaults, as those come from the checkpoint."""
    declared = options_of(SamplingParams)
    options = [replace(declared[name], help=text, default=None) for name, text in SAMPLING_HELP.items()]
    add_flags(parser, "sampling", options)


def sampling_options(parsed: argparse.Namespace, **defaults: Any) -> dict[str, Any]:
    """Keywords of `SamplingParams`, checked now so that a bad one is reported before the model loads."""
    keywords = defaults | given(parsed, SAMPLING_HELP)
    SamplingParams(**keywords)
    return keywords
