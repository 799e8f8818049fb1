"""Reads a checkpoint's tensors one at a time, as data only."""

import glob
import math
import os
import zlib
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import FLOAT32, FLOAT_TYPES, Array, DType, name_of
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.loading.hub import ModelFiles
from spanwise.loading.safetensors_file import open_safetensors
from spanwise.utils import checks
from spanwise.utils.config_fields import text_config
from spanwise.utils.files import read_json
from spanwise.utils.narrow_floats import from_float32

SAFETENSORS, PICKLED = ("model", "safetensors"), ("pytorch_model", "bin")
FORMATS = {"safetensors": [SAFETENSORS], "pt": [PICKLED]}
LIGHTNING = ["*.ckpt", "checkpoints/*.ckpt"]  # the second is where a training run leaves them
OTHER_NAMES = {"safetensors": ["*.safetensors"], "pt": ["*.pt", *LIGHTNING]}
DUMMY_PERIOD = 1_048_583  # random weights repeat, as drawing billions takes minutes; a prime, so that rows differ

Shards = dict[Path, list[str]]
"""Files of weights, each with the tensors that an index places in it."""


class Checkpoint:
    """The tensors of a model's safetensors or PyTorch files, by name."""

    def __init__(self, files: ModelFiles, load_format: str, subfolder: str = "", named: str | None = None) -> None:
        """`named` is the file of weights, or their index, if config.json names one."""
        self._name = files.name
        self._tensors: dict[str, LazyTensor] = {}
        shards = _named_shards(files, named) if named else _shards(files, load_format, subfolder)
        for path, indexed in shards.items():
            tensors = open_tensors(path)
            for name in tensors.keys() - set(indexed):  # it may be a stale copy of what the index places elsewhere
                self._tensors.setdefault(name, tensors[name])
            self._tensors |= {name: tensors[name] for name in indexed if name in tensors}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self._tensors:
            raise CheckpointError(f"{self._name} lacks the tensor {name}: check that config.json fits the weights.")
        return self._tensors[name].shape

    def dtype_of(self, name: str) -> DType:
        return self._tensors[name].dtype

    def find(self, name: str, shape: tuple[int, ...], dtypes: Collection[DType] = FLOAT_TYPES.values()) -> LazyTensor:
        if (found := self.shape_of(name)) != shape:
            raise CheckpointError(
                f"{name} in {self._name} has the shape {list(found)}, and config.json implies {list(shape)}: "
                "check that they belong together."
            )
        if (tensor := self._tensors[name]).dtype not in dtypes:
            wanted = ", or ".join(map(name_of, dtypes))
            message = f"{name} in {self._name} is {name_of(tensor.dtype)}: use a checkpoint in which it is {wanted}."
            raise CheckpointError(message)
        return tensor


class DummyCheckpoint:
    """Random weights, the same on every load, for measuring a model that is not at hand."""

    def __init__(self, config: dict[str, Any]) -> None:
        names = (own.get(key) for own in (config, text_config(config)) for key in ("dtype", "torch_dtype"))
        self._dtype = FLOAT_TYPES.get(str(next(filter(None, names), None)), FLOAT32)

    def __contains__(self, name: str) -> bool:
        return False

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        def read() -> Array:
            centre = 1.0 if len(shape) == 1 and name.endswith(("weight", "var")) else 0.0  # a norm's scales
            levels = np.linspace(centre - 0.03, centre + 0.03, 256, dtype=np.float32)
            levels = from_float32(levels, self._dtype)
            count = min(math.prod(shape), DUMMY_PERIOD)
            drawn = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, count, np.uint8)
            return np.resize(levels[drawn], shape)

        return LazyTensor(shape, self._dtype, read)


def _shards(files: ModelFiles, load_format: str, subfolder: str) -> Shards:
    """Finds and fetches the files of weights: one file, the shards of an index, or else files with unusual names."""

    def fetch(*patterns: str) -> Path:
        return files.fetch([str(PurePosixPath(subfolder, pattern)) for pattern in patterns]) / subfolder

    for stem, suffix in FORMATS.get(load_format, [SAFETENSORS, PICKLED]):
        single, index = f"{stem}.{suffix}", f"{stem}.{suffix}.index.json"
        if ((folder := fetch(single, index)) / single).exists():
            return {folder / single: []}
        if shards := _indexed_shards(files, folder / index, subfolder):
            return shards
        if paths := sorted(fetch(f"{stem}[-.]*.{suffix}").glob(f"{stem}*.{suffix}")):
            return _unindexed(paths)
    # Otherwise they have names of their own, as a Lightning checkpoint has.
    candidates: list[str] = []
    for pattern in OTHER_NAMES.get(load_format, ["*.pt", "*.safetensors", *LIGHTNING]):
        paths = sorted((folder := fetch(pattern)).glob(pattern))
        if len(paths) == 1 or (paths and pattern.endswith("safetensors")):
            return _unindexed(paths)
        candidates += [path.relative_to(folder).as_posix() for path in paths]
    if candidates:
        raise CheckpointError(
            f"{files.name} has no weights under a usual name, and several files that may hold them "
            f"({', '.join(map(checks.quoted, candidates[:8]))}): keep one, or choose it with "
            'hf_overrides={"transformers_weights": NAME}.'
        )
    raise CheckpointError(
        f"{files.name} has no weights for load_format={load_format!r}: add model.safetensors or pytorch_model.bin, "
        'or pass load_format="dummy" for random ones.'
    )


def _unindexed(paths: list[Path]) -> Shards:
    """Shards with no index. Where two hold the same tensor, the last by name wins."""
    return {path: [] for path in reversed(paths)}


def _named_shards(files: ModelFiles, name: str) -> Shards:
    (path,) = _fetch_named(files, [name], "", "transformers_weights in config.json")
    return _indexed_shards(files, path, "") if path.suffix == ".json" else {path: []}


def _indexed_shards(files: ModelFiles, index: Path, subfolder: str) -> Shards:
    places = read_json(index).get("weight_map", {})
    if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise CheckpointError(f"weight_map in {index} must give each tensor's file: repair it, or download it again.")
    by_shard: dict[str, list[str]] = {}
    for tensor, shard in places.items():
        by_shard.setdefault(shard, []).append(tensor)
    return dict(zip(_fetch_named(files, list(by_shard), subfolder, index.name), by_shard.values(), strict=True))


def _fetch_named(files: ModelFiles, names: list[str], subfolder: str, named_in: str) -> list[Path]:
    """Fetches the files that `named_in` lists, and refuses any outside the model's folder.

    That is judged by name, since every file in the Hub's cache is a link to another folder.
    """
    paths = [PurePosixPath(subfolder, str(name)) for name in names]
    if outside := [str(path) for path in paths if path.is_absolute() or ".." in path.parts]:
        raise CheckpointError(
            f"{named_in} names {checks.quoted(outside[0])}, which is outside the folder of {files.name}: "
            "move the file into it, and correct the name."
        )
    folder = files.fetch([glob.escape(str(path)) for path in paths])
    if absent := [str(path) for path in paths if not os.path.isfile(folder / path)]:
        raise CheckpointError(
            f"{folder} lacks the shard {checks.quoted(absent[0])}, which {named_in} names: download it again."
        )
    return [folder / path for path in paths]


def open_tensors(path: Path) -> dict[str, LazyTensor]:
    if path.suffix == ".safetensors":
        return open_safetensors(path)
    from spanwise.loading.pickled_file import open_pickled  # which needs PyTorch

    return open_pickled(path)
