"""A sentence-transformers checkpoint's modules. Their class names are compared, and never imported."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

from spanwise.core.errors import CheckpointError
from spanwise.layers.linear import Linear
from spanwise.layers.weights import Weights
from spanwise.loading.hub import ModelFiles
from spanwise.loading.sentence_settings import SentenceSettings, unsupported_setting
from spanwise.prompts.sentence_format import SentenceFormat
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.utils import checks
from spanwise.utils.files import read_json, read_json_list

POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
DENSE_ACTIVATIONS = {"Identity": "identity", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
BARE_DENSE = {"bias": False, "activation_function": "Identity"}


class _Dense(NamedTuple):
    folder: str
    module: str
    config: dict[str, Any]


class SentenceModules:
    """What follows the Transformer module: pooling, Dense layers and normalisation, or a LogitScore."""

    FILES = ("modules.json", *SentenceSettings.FILES)

    def __init__(
        self, poolings: tuple[str, ...] = (), normalises: bool = False, dense: Mapping[str, tuple[int, int]] = {}
    ) -> None:
        """`dense` gives the inputs and outputs of bare matrices that lie among the model's own, as in a GGUF file."""
        self.poolings, self.normalises, self.settings = poolings, normalises, SentenceSettings()
        self.logit_score: dict[str, Any] | None = None
        """The config of a LogitScore module, which scores a pair by the logits of one or two tokens."""
        self.gives_scores = False
        """Whether the last Dense layer gives a cross-encoder's scores."""
        self._present, self._pools_prompt = False, True
        self._dense = [
            _Dense("", name, BARE_DENSE | {"in_features": inputs, "out_features": outputs})
            for name, (inputs, outputs) in dense.items()
        ]

    def read(self, files: ModelFiles, folder: Path) -> Self:
        self.settings, modules = SentenceSettings.read(folder), read_json_list(folder / "modules.json")
        self._present = bool(modules)
        for index, module in enumerate(modules):
            name, path = str(module.get("type")), PurePosixPath(module.get("path") or "")
            kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
            if kind == "Dropout" or (kind == "Transformer" and index == 0 and not path.parts):
                continue
            if path.is_absolute() or ".." in path.parts or kind not in self._next_kinds():
                raise CheckpointError(
                    f"modules.json has {name} at {str(path)!r}, which is not supported there: use a checkpoint "
                    "made of a Transformer and then either a LogitScore, or a Pooling, any Dense layers and a "
                    "Normalize, in that order."
                )
            self._add(kind, str(path), _read_config(files, path, required=kind != "Normalize"))
        return self

    @property
    def format(self) -> SentenceFormat:
        return replace(self.settings.format, pools_prompt=self._pools_prompt, has_modules=self._present)

    def sentence_limit(self, tokenizer: Tokenizer | None) -> int | None:
        """sentence-transformers' `max_seq_length`, which newer releases keep in the tokenizer's settings."""
        return self.settings.max_length or (tokenizer.model_max_length if tokenizer and self._present else None)

    def dense_layers(self, width: int, weights: Callable[[str], Weights]) -> tuple[list[Linear], int]:
        """The layers after pooling, and the width that they end with."""
        layers = []
        for path, module, config in self._dense:
            name = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
            if name not in DENSE_ACTIVATIONS or config.get("use_residual") or config.get("in_features") != width:
                raise CheckpointError(
                    f"{path or module} is not supported: a Dense layer must take the {width} values before it, with no "
                    f"residual, and end with one of {', '.join(DENSE_ACTIVATIONS)}."
                )
            inputs, width = width, checks.size(config, "out_features")
            layers.append(
                Linear(weights(path), inputs, {module: width}, config.get("bias", True), DENSE_ACTIVATIONS[name])
            )
            layers[-1].pack()
        return layers, width

    def _next_kinds(self) -> tuple[str, ...]:
        """The kinds of module that may follow those read so far."""
        if self.logit_score or self.gives_scores:
            return ()
        if not self.poolings:
            return ("Pooling", "LogitScore")
        return ("Normalize",) if self.normalises else ("Dense", "Normalize")

    def _add(self, kind: str, path: str, config: dict[str, Any]) -> None:
        source = "causal_logits" if kind == "LogitScore" else "sentence_embedding"
        self.gives_scores = kind == "Dense" and config.get("module_output_name") == "scores"
        for key in ("module_input_name", *(() if self.gives_scores else ("module_output_name",))):
            if config.get(key) not in (None, source):
                raise unsupported_setting(f"{path}/config.json", key, config[key])
        if kind == "Pooling":
            self.poolings, self._pools_prompt = _poolings(config), config.get("include_prompt", True)
        elif kind == "Dense":
            self._dense.append(_Dense(path, "linear", config))
        elif kind == "Normalize":
            self.normalises = True
        else:
            self.logit_score = config


def _read_config(files: ModelFiles, path: PurePosixPath, required: bool) -> dict[str, Any]:
    config = read_json(files.fetch([str(path / "config.json")]) / path / "config.json")
    if required and not config:
        raise CheckpointError(f"{files.name} lacks {path}/config.json, which modules.json names: download it again.")
    return config


def _poolings(config: dict[str, Any]) -> tuple[str, ...]:
    flagged = [name for flag, name in POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    names = checks.strings("pooling_mode", config.get("pooling_mode") or flagged or "mean")
    return tuple(checks.choice("pooling_mode", name, POOLING_FLAGS.values()) for name in names)
