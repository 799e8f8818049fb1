"""vLLM's argument parser, and its engine flags for a script's own command line."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from spanwise.cli.flags import add_flags, given
from spanwise.cli.spelling import with_dashes
from spanwise.compat.options import OPTIONS
from spanwise.options import EngineArgs
from spanwise.utils.declarations import options_of

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"
WITHOUT_VLLM_FLAG = {
    *("mmproj", "chat_template", "device", "request_memory_bytes", "step_timeout", "override_pooler_config", "task"),
    *("swap_space", "max_seq_len_to_capture", "disable_log_requests"),
}
"""Options that vLLM has no flag for. A script may use these names for flags of its own."""


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes underscores for dashes, `--json-flag.key value`, and flags from a YAML file with `--config`."""

    def __init__(self, *arguments: Any, add_json_tip: bool = True, **options: Any) -> None:
        super().__init__(*arguments, **options)

    def add_argument(self, *names: Any, deprecated: bool = False, **options: Any) -> argparse.Action:
        return super().add_argument(*names, **options)

    def add_argument_group(self, *arguments: Any, **options: Any) -> Any:
        group = super().add_argument_group(*arguments, **options)
        add = group.add_argument
        group.add_argument = lambda *names, deprecated=False, **own: add(*names, **own)  # type: ignore[method-assign]
        return group

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        known = self._option_string_actions
        arguments = with_dashes(list(sys.argv[1:] if args is None else args), known)
        if "--config" in arguments[:-1] and "--config" not in known:
            from spanwise.cli.config_file import read_flags

            at = arguments.index("--config")  # its flags come first, so that the others win
            arguments = read_flags(Path(arguments[at + 1]), self) + arguments[:at] + arguments[at + 2 :]
        return super().parse_known_args(arguments, namespace)


def add_vllm_flags(parser: argparse.ArgumentParser, owner: type, async_args_only: bool) -> None:
    """Adds the engine's flags. The namespace always holds `owner`'s options, and vLLM's others only if given."""
    skipped = {*WITHOUT_VLLM_FLAG, "model", *(options_of(EngineArgs) if async_args_only else ())}
    own = {name: replace(option, has_flag=True) for name, option in options_of(owner).items() if name not in skipped}
    add_flags(parser, "engine", own.values(), logits_processors={"nargs": "+"})
    if not async_args_only:
        parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hub name, a folder or a GGUF file")
        add_flags(parser, "vLLM", _vllm_only_options(owner))
    defaults = {name: option.default for name, option in own.items() if parser.get_default(name) is argparse.SUPPRESS}
    parser.set_defaults(**defaults)


def engine_keywords(parsed: argparse.Namespace, owner: type) -> dict[str, Any]:
    """The keywords for `owner`, from the flags that `add_vllm_flags` added."""
    names = options_of(owner).keys() - WITHOUT_VLLM_FLAG | {option.name for option in _vllm_only_options(owner)}
    return given(parsed, names)


def _vllm_only_options(owner: type) -> list[Any]:
    return [option for name, option in OPTIONS.items() if name not in options_of(owner) and "_log_requests" not in name]
