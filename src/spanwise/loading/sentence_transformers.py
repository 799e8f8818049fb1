"""A sentence-transformers checkpoint's own settings. Its class names are compared, and never imported."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, Self

from spanwise.core.errors import CheckpointError
from spanwise.layers.linear import Linear
from spanwise.layers.weights import Weights
from spanwise.loading.hub import ModelFiles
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


class SentenceModules:
    FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")

    def __init__(self, poolings: tuple[str, ...] = (), normalises: bool = False) -> None:
        self.poolings, self.normalises = poolings, normalises
        self.lower_case = self._present = False
        self.score_activation: str | None = None
        self._settings: dict[str, Any] = {}
        self._dense: list[tuple[str, dict[str, Any]]] = []

    def read(self, files: ModelFiles, folder: Path) -> Self:
        self._settings = read_json(folder / "sentence_bert_config.json")
        self.lower_case = bool(self._settings.get("do_lower_case"))
        self.score_activation = read_json(folder / "config_sentence_transformers.json").get("activation_fn")
        modules = read_json_list(folder / "modules.json")
        self._present = bool(modules)
        for index, module in enumerate(modules):
            name, path = str(module.get("type")), PurePosixPath(module.get("path") or "")
            kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
            is_inside = not path.is_absolute() and ".." not in path.parts
            if kind == "Transformer" and index == 0 and not path.parts:
                continue
            if kind == "Pooling" and is_inside and not self.poolings:
                self.poolings = _poolings(_read_config(files, path))
            elif kind == "Dense" and is_inside and self.poolings and not self.normalises:
                self._dense.append((str(path), _read_config(files, path)))
            elif kind == "Normalize":
                self.normalises = True
            else:
                raise CheckpointError(
                    f"modules.json has {name} at {str(path)!r}, which is not supported there: use a checkpoint "
                    "made of a Transformer, a Pooling, any Dense layers and a Normalize, in that order."
                )
        return self

    def sentence_limit(self, tokenizer: Tokenizer | None) -> int | None:
        """Newer releases keep it in the tokenizer's settings."""
        saved = self._settings.get("max_seq_length")
        return saved or (tokenizer.model_max_length if tokenizer and self._present else None)

    def dense_layers(self, width: int, weights: Callable[[str], Weights]) -> tuple[list[Linear], int]:
        """The layers after pooling, and the width that they end with."""
        layers = []
        for path, config in self._dense:
            name = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
            if name not in DENSE_ACTIVATIONS or config.get("use_residual") or config.get("in_features") != width:
                raise CheckpointError(
                    f"{path} is not supported: a Dense layer must take the {width} values before it, with no "
                    f"residual, and end with one of {', '.join(DENSE_ACTIVATIONS)}."
                )
            inputs, width = width, checks.size(config, "out_features")
            layers.append(
                Linear(weights(path), inputs, {"linear": width}, config.get("bias", True), DENSE_ACTIVATIONS[name])
            )
            layers[-1].pack()
        return layers, width


def _read_config(files: ModelFiles, path: PurePosixPath) -> dict[str, Any]:
    if not (config := read_json(files.fetch([str(path / "config.json")]) / path / "config.json")):
        raise CheckpointError(f"{files.name} lacks {path}/config.json, which modules.json names: download it again.")
    return config


def _poolings(config: dict[str, Any]) -> tuple[str, ...]:
    flagged = [name for flag, name in POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    names = checks.strings("pooling_mode", config.get("pooling_mode") or flagged or "mean")
    return tuple(checks.choice("pooling_mode", name, POOLING_FLAGS.values()) for name in names)
