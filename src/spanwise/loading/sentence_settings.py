"""The settings that sentence-transformers saves beside its modules. Each is honoured, or refused by name."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.prompts.sentence_format import SentenceFormat
from spanwise.utils import checks
from spanwise.utils.files import read_json

MODEL_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
BLANK_PROMPTS = {"query": "", "document": ""}  # sentence-transformers knows these names, saved or not
SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits", "text-generation": "logits"}
"""The output of Transformers' model that is read, by `transformer_task`."""
HARMLESS_ARGUMENTS = (
    *("trust_remote_code", "token", "revision", "cache_dir", "local_files_only", "use_fast", "padding_side"),
    *("dtype", "torch_dtype", "attn_implementation", "device_map", "use_cache", "add_pooling_layer"),
)
HARMLESS_PROCESSING = {"padding": (True, "longest"), "truncation": (True, "longest_first"), "return_tensors": ("pt",)}


@dataclass(frozen=True)
class SentenceSettings:
    FILES: ClassVar = (MODEL_FILE, *TRANSFORMER_FILES, "tokenizer_config.json")

    format: SentenceFormat = field(default_factory=SentenceFormat)
    max_length: int | None = None
    lower_case: bool = False
    truncate_dim: int | None = None
    similarity: str = "cosine"
    score_activation: str | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        name = next((name for name in TRANSFORMER_FILES if (folder / name).exists()), TRANSFORMER_FILES[0])
        model, tokenizer = read_json(folder / MODEL_FILE), read_json(folder / "tokenizer_config.json")
        try:
            return cls._of(model, _Section(name, read_json(folder / name)), tokenizer)
        except InvalidInputError as error:
            raise CheckpointError(f"In the sentence-transformers settings of {folder}, {error}") from error

    @classmethod
    def _of(cls, model: dict[str, Any], transformer: "_Section", tokenizer_config: dict[str, Any]) -> Self:
        _check_model(transformer)
        tokenizer = transformer.section("tokenizer_args", "processor_kwargs")
        tokenizer.allow_only((*HARMLESS_ARGUMENTS, "model_max_length", "truncation_side"))
        processing, variables = _processing(transformer)
        prompts = BLANK_PROMPTS | _Section(MODEL_FILE, model).section("prompts").values
        message = transformer.section("modality_config").section("message").values
        sentences = SentenceFormat(
            prompts={name: checks.text("prompts", text or "") for name, text in prompts.items()},
            default_prompt_name=checks.choice(
                "default_prompt_name", model.get("default_prompt_name"), (None, *prompts)
            ),
            message_format=message.get("format", "flat") if message else None,
            template_variables=variables,
            add_special_tokens=processing.get("add_special_tokens"),
            truncation_side=(tokenizer_config | tokenizer.values).get("truncation_side") or "right",
            lengths={role: transformer.size(f"{role}_length") for role in ("query", "document")},
        )
        length = checks.optional_integer("max_length", processing.get("max_length"), 1)
        return cls(
            sentences,
            max_length=length or tokenizer.size("model_max_length") or transformer.size("max_seq_length"),
            lower_case=bool(transformer.values.get("do_lower_case")),
            truncate_dim=checks.optional_integer("truncate_dim", model.get("truncate_dim"), 1),
            similarity=name if (name := model.get("similarity_fn_name")) in SIMILARITIES else "cosine",
            score_activation=model.get("activation_fn"),
        )


def unsupported_setting(place: str, key: str, value: Any) -> CheckpointError:
    return CheckpointError(
        f"{place} sets {checks.quoted(key)} to {checks.quoted(value)}, which is not supported: use a checkpoint "
        "without that setting, or remove it if the results may differ from sentence-transformers'."
    )


@dataclass(frozen=True)
class _Section:
    """A JSON object in a file of settings, with the name that an error gives it."""

    place: str
    values: dict[str, Any]

    def section(self, *names: str) -> "_Section":
        """The object under the first of these keys that is set, or an empty one."""
        name = next((name for name in names if self.values.get(name)), names[0])
        if not isinstance(values := self.values.get(name) or {}, dict):
            raise checks.invalid(name, "an object", values)
        return _Section(f"{name} in {self.place}", values)

    def size(self, key: str) -> int | None:
        return checks.optional_integer(key, self.values.get(key), 1)

    def require(self, key: str, accepted: Collection[Any] = ()) -> None:
        """Refuses a key, unless it is null or has one of these values."""
        if (value := self.values.get(key)) is not None and value not in tuple(accepted):
            raise unsupported_setting(self.place, key, value)

    def allow_only(self, keys: Collection[str]) -> None:
        for key in (key for key in self.values if key not in keys):
            self.require(key)


def _check_model(transformer: _Section) -> None:
    """Refuses the settings that load another model or tokenizer than the folder's, or read another of its outputs."""
    transformer.require("transformer_task", OUTPUTS)
    transformer.require("module_output_name", ("token_embeddings", "scores", "causal_logits"))
    transformer.require("query_expansion")
    transformer.require("tokenizer_name_or_path")
    transformer.section("model_args", "model_kwargs").allow_only(HARMLESS_ARGUMENTS)
    transformer.section("config_args", "config_kwargs").allow_only(HARMLESS_ARGUMENTS)
    output = OUTPUTS[transformer.values.get("transformer_task") or "feature-extraction"]
    for modality in map(transformer.section("modality_config").section, ("text", "message")):
        modality.require("method", ("forward",))
        modality.require("method_output_name", (output, [output]))
        modality.require("format", ("flat", "structured"))


def _processing(transformer: _Section) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits `processing_kwargs` into the tokenizer's arguments and the chat template's variables."""
    saved = transformer.section("processing_kwargs")
    common, text, template = map(saved.section, ("common", "text", "chat_template"))
    for section in (common, text, template):
        for key, accepted in HARMLESS_PROCESSING.items():
            section.require(key, accepted)
    for section in (common, text):
        section.allow_only((*HARMLESS_PROCESSING, "max_length", "add_special_tokens", "logits_to_keep"))
    template.require("restore_suffix", (True,))
    for key in ("tokenize", "return_dict", "chat_template", "conversation"):
        template.require(key)
    sizes = {key: value for key, value in template.values.items() if key in (*HARMLESS_PROCESSING, "max_length")}
    return common.values | text.values | sizes, {key: template.values[key] for key in template.values.keys() - sizes}
