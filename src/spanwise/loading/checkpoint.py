"""Reads a checkpoint's tensors one at a time, as data only."""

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
from spanwise.utils.files import read_json
from spanwise.utils.narrow_floats import from_float32

SAFETENSORS, PICKLED = ("model", "safetensors"), ("pytorch_model", "bin")
FORMATS = {"safetensors": [SAFETENSORS], "pt": [PICKLED]}


class Checkpoint:
    def __init__(self, files: ModelFiles, load_format: str, subfolder: str = "") -> None:
        self._name = files.name
        self._tensors: dict[str, LazyTensor] = {}
        for path in _shards(files, load_format, subfolder):
            self._tensors |= open_tensors(path)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self._tensors:
            raise CheckpointError(f"{self._name} lacks the tensor {name}: check that config.json fits the weights.")
        return self._tensors[name].shape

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
        self._dtype = FLOAT_TYPES.get(config.get("dtype") or config.get("torch_dtype") or "", FLOAT32)

    def __contains__(self, name: str) -> bool:
        return False

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        def read() -> Array:
            centre = 1.0 if len(shape) == 1 and name.endswith(("weight", "var")) else 0.0  # a norm's scales
            levels = np.linspace(centre - 0.03, centre + 0.03, 256, dtype=np.float32)
            levels = from_float32(levels, self._dtype)
            values: Array = levels[np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, shape, np.uint8)]
            return values

        return LazyTensor(shape, self._dtype, read)


def _shards(files: ModelFiles, load_format: str, subfolder: str) -> list[Path]:
    for stem, suffix in FORMATS.get(load_format, [SAFETENSORS, PICKLED]):
        single, index = f"{stem}.{suffix}", f"{stem}.{suffix}.index.json"
        folder = files.fetch([str(PurePosixPath(subfolder, name)) for name in (single, index, f"{stem}[-.]*.{suffix}")])
        folder /= subfolder
        if (folder / single).exists():
            return [folder / single]
        if names := sorted(set(read_json(folder / index).get("weight_map", {}).values())):
            if absent := [name for name in names if not (folder / name).exists()]:
                raise CheckpointError(f"{folder} lacks the shard {absent[0]}, which {index} names: download it again.")
            return [folder / name for name in names]
        if paths := sorted(folder.glob(f"{stem}*.{suffix}")):
            return paths
    # Otherwise they have names of their own, as a Lightning checkpoint has.
    for suffix in {"safetensors": ["safetensors"], "pt": ["pt"]}.get(load_format, ["pt", "safetensors"]):
        paths = sorted((files.fetch([str(PurePosixPath(subfolder, f"*.{suffix}"))]) / subfolder).glob(f"*.{suffix}"))
        if len(paths) == 1 or (paths and suffix == "safetensors"):
            return paths
    raise CheckpointError(
        f"{files.name} has no weights for load_format={load_format!r}: add model.safetensors or pytorch_model.bin, "
        'or pass load_format="dummy" for random ones.'
    )


def open_tensors(path: Path) -> dict[str, LazyTensor]:
    if path.suffix == ".safetensors":
        return open_safetensors(path)
    from spanwise.loading.pickled_file import open_pickled  # which needs PyTorch

    return open_pickled(path)
