"""A checkpoint's defaults for generation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.loading.gguf.model import GgufModel
from spanwise.options import EngineArgs
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.sampling_params import SamplingParams
from spanwise.utils import checks
from spanwise.utils.config_fields import text_config
from spanwise.utils.files import read_json
from spanwise.utils.logs import logger

FILE = "generation_config.json"
SAMPLING_DEFAULTS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "skip_special_tokens")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
}
"""From the file's fields to the keywords of `SamplingParams`."""
UNAPPLIED: dict[str, tuple[Any, str | None]] = {
    "do_sample": (True, "temperature=0"),
    "max_length": (20, "max_tokens"),
    "min_length": (0, "min_tokens"),
    "min_new_tokens": (0, "min_tokens"),
    "stop_strings": (None, "stop"),
    "bad_words_ids": (None, "bad_words"),
    "suppress_tokens": (None, "logit_bias"),
    "sequence_bias": (None, "logit_bias"),
    "num_return_sequences": (1, "n"),
    "num_beams": (1, "use_beam_search and best_of"),
    "length_penalty": (1, "length_penalty"),
    "early_stopping": (False, "early_stopping"),
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), (1, None)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty", "token_healing"), (0, None)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0, None)),
    **dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "top_h"), (None, None)),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time"), (None, None)),
    **dict.fromkeys(("force_words_ids", "constraints", "dola_layers"), (None, None)),
}
"""Fields that change Transformers' results and that vLLM ignores, with the value that asks for nothing, and what
`SamplingParams` has in their place."""
REPLY_ENDINGS = {("<|call|>", "<|return|>"): ("<|end|>",), ("<|tool_response>", "<turn|>"): ()}
"""The tokens that end a reply in Harmony and in Gemma 4's format, with those that only end a message within it.

A vocabulary that has the former is of that format. Its checkpoint, and a GGUF file above all, may list just one.
"""


@dataclass(frozen=True)
class GenerationConfig:
    eos_ids: tuple[int, ...]
    defaults: dict[str, Any]
    """Keywords of `SamplingParams`."""
    unapplied: tuple[str, ...] = ()
    """The fields that ask for something which is not done, each with the way to get it if there is one."""
    overrides_eos: bool = False
    """Whether the user chose `eos_ids`."""

    def ending_ids(self, tokenizer: Tokenizer | None) -> set[int]:
        """The tokens that end a sequence, unless its request ignores them."""
        if tokenizer is None:
            return set(self.eos_ids)
        ids = {*self.eos_ids, tokenizer.eos_token_id}
        for endings, others in () if self.overrides_eos else REPLY_ENDINGS.items():
            if tokenizer.unk_token_id not in (own := tokenizer.convert_tokens_to_ids(endings)):
                ids = ids.union(own).difference(tokenizer.convert_tokens_to_ids(others))
        return {id for id in ids if id is not None}


def read_generation_config(source: Path | GgufModel, config: dict[str, Any], args: EngineArgs) -> GenerationConfig:
    if args.generation_config not in ("auto", "vllm"):
        source = folder = Path(args.generation_config)
        if not (folder / FILE).exists():
            message = f'generation_config must be "auto", "vllm" or a folder with {FILE}, not {folder}.'
            raise InvalidInputError(message, "generation_config")
    if isinstance(source, Path):
        saved = read_json(source / FILE) or _older_fields(config)
    else:
        saved = source.sampling_defaults() if args.generation_config == "auto" else {}
    overrides = args.override_generation_config or {}
    listed = config.get("eos_token_id")
    if listed is None:
        listed = text_config(config).get("eos_token_id")
    eos = ({"eos_token_id": listed} | saved | overrides)["eos_token_id"]
    settings = ({} if args.generation_config == "vllm" else saved) | overrides
    defaults = {own: settings[name] for name, own in SAMPLING_DEFAULTS.items() if settings.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except InvalidInputError as error:  # a request that sets the field still works
        logger.warning("In the %s of %s, %s Requests that leave it out will be refused.", FILE, args.model, error)
    return GenerationConfig(_eos_ids(args.model, eos), defaults, _unapplied(settings), "eos_token_id" in overrides)


def _older_fields(config: dict[str, Any]) -> dict[str, Any]:
    """The generation settings that older checkpoints keep in config.json.

    `do_sample` is left out, as those configs all have it, whether it was chosen or not.
    """
    return {name: config[name] for name in UNAPPLIED if name in config and name != "do_sample"}


def _eos_ids(model: str, eos: Any) -> tuple[int, ...]:
    ids = [id for id in (eos if isinstance(eos, list | tuple) else [eos]) if id is not None]
    if not all(isinstance(id, int | float) and id % 1 == 0 for id in ids):
        raise CheckpointError(
            f"eos_token_id of {model} must be an integer or a list of them, not {checks.quoted(eos)}: "
            f"correct it in {FILE} or config.json."
        )
    return tuple(map(int, ids))


def _unapplied(settings: dict[str, Any]) -> tuple[str, ...]:
    moot = {"do_sample": settings.get("temperature") == 0, "max_length": settings.get("max_new_tokens")}
    return tuple(
        f"{name} (use {instead})" if instead else name
        for name, (neutral, instead) in UNAPPLIED.items()
        if settings.get(name) not in (None, [], neutral) and not moot.get(name)
    )
