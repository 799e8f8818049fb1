"""Reads a checkpoint's tensors one at a time, as data only."""

import functools
import pickle
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spanwise.core.errors import CheckpointError
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.loading.hub import ModelFiles
from spanwise.utils.files import read_json

SAFETENSORS, PICKLED = ("model", "safetensors"), ("pytorch_model", "bin")
FORMATS = {"safetensors": [SAFETENSORS], "pt": [PICKLED]}
SAFETENSORS_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in SAFETENSORS_DTYPES.values()}
SAFETENSORS_DTYPES |= {"I8": torch.int8, "I32": torch.int32, "I64": torch.int64}


class Checkpoint:
    def __init__(self, files: ModelFiles, load_format: str, subfolder: str = "", in_parts: bool = False) -> None:
        """With `in_parts`, cutting a tensor reads only the pages of the file that the cut lies in."""
        self._name = files.name
        self._tensors: dict[str, tuple[tuple[int, ...], Any, Any]] = {}
        for path in _shards(files, load_format, subfolder):
            for name, shape, dtype, read in open_tensors(path):
                is_mapped = in_parts and path.suffix == ".safetensors"  # a pickled file is mapped anyway, if it can be
                self._tensors[name] = shape, dtype, functools.partial(_mapped, path, name) if is_mapped else read

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self._tensors:
            raise CheckpointError(f"{self._name} lacks the tensor {name}: check that config.json fits the weights.")
        return self._tensors[name][0]

    def find(self, name: str, shape: tuple[int, ...], dtypes: Collection[torch.dtype] = DTYPES.values()) -> LazyTensor:
        found, (_, dtype, read) = self.shape_of(name), self._tensors[name]
        if found != shape:
            raise CheckpointError(
                f"{name} in {self._name} has the shape {list(found)}, and config.json implies {list(shape)}: "
                "check that they belong together."
            )
        if dtype not in dtypes:
            wanted = ", or ".join(str(own).removeprefix("torch.") for own in dtypes)
            raise CheckpointError(f"{name} in {self._name} is {dtype}: use a checkpoint in which it is {wanted}.")
        return LazyTensor(shape, dtype, read)


class DummyCheckpoint:
    """Random weights, the same on every load, for measuring a model that is not at hand."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._dtype = DTYPES.get(config.get("dtype") or config.get("torch_dtype") or "", torch.float32)

    def __contains__(self, name: str) -> bool:
        return False

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        def read() -> Tensor:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            centre = 1.0 if len(shape) == 1 and name.endswith(("weight", "var")) else 0.0  # a norm's scales
            return torch.empty(shape, dtype=self._dtype).uniform_(centre - 0.03, centre + 0.03, generator=generator)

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


def open_tensors(path: Path) -> Iterator[tuple[str, tuple[int, ...], Any, Any]]:
    """Each tensor's name, shape and dtype, and a function that reads it."""
    return _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickled(path)


def _open_safetensors(path: Path) -> Iterator[tuple[str, tuple[int, ...], Any, Any]]:
    try:
        # Not mapped: mapped pages would count against the process beside their repacked copies.
        file = safe_open(path, framework="pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from error
    for name in file.keys():  # noqa: SIM118  (it is not a mapping)
        header = file.get_slice(name)
        dtype = SAFETENSORS_DTYPES.get(header.get_dtype(), header.get_dtype())
        yield name, tuple(header.get_shape()), dtype, lambda name=name: file.get_tensor(name)


def _mapped(path: Path, name: str) -> Tensor:
    """Each has a mapping of its own, so the pages that were read leave the process with it."""
    with safe_open(path, framework="pt", backend="mmap") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def _open_pickled(path: Path) -> Iterator[tuple[str, tuple[int, ...], Any, Any]]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        message = f"{path} is damaged or holds more than tensors, and was not loaded: use safetensors weights."
        raise CheckpointError(message) from error
    except Exception as error:  # a cut-off pickle can fail in any way
        raise _damaged(path, error) from error
    if not isinstance(tensors, dict):
        raise CheckpointError(f"{path} holds no named tensors: save the model's state_dict.")
    for name, tensor in tensors.get("state_dict", tensors).items():
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
            yield name.replace("_timm_module.", ""), tuple(tensor.shape), tensor.dtype, tensor.detach


def _damaged(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(f"The checkpoint file {path} is cut off or damaged ({error}): download it again.")
