"""Reads checkpoints that are already quantised to integers: GPTQ, AWQ and compressed-tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import FLOAT32, Array
from spanwise.kernels.formats.lazy_tensor import IntegerTensor, LazyTensor
from spanwise.loading.checkpoint import Checkpoint
from spanwise.utils import checks
from spanwise.utils.narrow_floats import to_float32

INT8, INT32, INT64 = map(np.dtype, (np.int8, np.int32, np.int64))
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in a word


class IntegerScheme:
    """The integers that a `quantization_config` describes. `groups` are compressed-tensors' settings for weights."""

    def __init__(self, method: str, config: dict[str, Any], groups: Sequence[dict[str, Any]] = ()) -> None:
        self.method = method
        self.group_sizes = [config.get("group_size"), config.get("q_group_size")]
        self.zero_shift, self.bits = 0, [4, 8]
        if method == "gptq":
            self.bits = [checks.choice("GPTQ's bits", config.get("bits", 0), (4, 8)), 4, 8]
            layout = (
                "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
            )
            self.zero_shift = checks.choice("checkpoint_format", layout or "gptq", ("gptq", "gptq_v2")) == "gptq"
            checks.choice("pack_dtype", config.get("pack_dtype", "int32"), ["int32"])
        elif method == "awq":
            checks.choice("AWQ's bits", config.get("bits", config.get("w_bit")), [4])
            checks.choice(
                "AWQ's version", str(config.get("version") or config.get("format") or "gemm").lower(), ["gemm"]
            )
        else:
            self._read_groups(groups)

    def _read_groups(self, groups: Sequence[dict[str, Any]]) -> None:
        for weights in groups:
            checks.choice("The weights' strategy", weights.get("strategy") or "group", ("group", "channel", "tensor"))
        self.bits = [checks.choice("num_bits", weights.get("num_bits", 8), (4, 8)) for weights in groups] or self.bits
        self.group_sizes = [weights.get("group_size") for weights in groups]


class QuantisedCheckpoint:
    """A `Source` that gives each quantised matrix under its usual name, "….weight". Other tensors pass through."""

    def __init__(self, checkpoint: Checkpoint, scheme: IntegerScheme) -> None:
        self._checkpoint, self._scheme = checkpoint, scheme

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint or (
            name.endswith(".weight") and self._is_quantised(name.removesuffix("weight"))
        )

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        if not name.endswith(".weight") or not self._is_quantised(stem := name.removesuffix("weight")):
            return self._checkpoint.find(name, shape)
        readers = {"gptq": self._gptq, "awq": self._awq, "compressed-tensors": self._compressed}
        bits, integers = readers[self._scheme.method](stem, *shape)
        return LazyTensor(shape, FLOAT32, lambda: integers().floats(), integers=integers, bits=bits)

    def _is_quantised(self, stem: str) -> bool:
        return stem + ("weight_scale" if self._scheme.method == "compressed-tensors" else "qweight") in self._checkpoint

    def _gptq(self, stem: str, outputs: int, inputs: int) -> tuple[int, Callable[[], IntegerTensor]]:
        bits = self._bits(stem + "qweight", inputs, axis=0)
        count = self._checkpoint.shape_of(stem + "scales")[0]
        values = self._int32_reader(stem + "qweight", (_num_words(inputs, bits), outputs))
        zeros = self._int32_reader(stem + "qzeros", (count, _num_words(outputs, bits)))
        scales = self._checkpoint.find(stem + "scales", (count, outputs))
        groups = self._groups(stem + "g_idx", inputs, count)

        def integers() -> IntegerTensor:
            # The format "gptq", unlike "gptq_v2", stores each zero point minus one.
            own = (_unpacked(zeros(), bits)[:, :outputs].astype(np.int32) + self._scheme.zero_shift) % 2**bits
            return IntegerTensor(
                _unpacked(values().T, bits)[:, :inputs],
                to_float32(scales.read()).T,
                own.T.astype(np.float32),
                groups(),
                bits,
            )

        return bits, integers

    def _awq(self, stem: str, outputs: int, inputs: int) -> tuple[int, Callable[[], IntegerTensor]]:
        count = self._checkpoint.shape_of(stem + "scales")[0]
        values = self._int32_reader(stem + "qweight", (inputs, _num_words(outputs, 4)))
        zeros = self._int32_reader(stem + "qzeros", (count, _num_words(outputs, 4)))
        scales, groups = self._checkpoint.find(stem + "scales", (count, outputs)), self._groups("", inputs, count)

        def by_output(words: Array) -> Array:
            eights = _unpacked(words, 4).reshape(len(words), -1, 8)
            return eights[:, :, AWQ_PLACES].reshape(len(words), -1).T[:outputs]

        return 4, lambda: IntegerTensor(
            by_output(values()), to_float32(scales.read()).T, by_output(zeros()).astype(np.float32), groups(), 4
        )

    def _compressed(self, stem: str, outputs: int, inputs: int) -> tuple[int, Callable[[], IntegerTensor]]:
        checkpoint, zero_name = self._checkpoint, stem + "weight_zero_point"
        if is_packed := stem + "weight_packed" in checkpoint:
            bits = self._bits(stem + "weight_packed", inputs, axis=1)
            values = self._int32_reader(stem + "weight_packed", (outputs, _num_words(inputs, bits)))
        else:
            bits, values = 8, checkpoint.find(stem + "weight", (outputs, inputs), [INT8]).read
        found = checkpoint.shape_of(stem + "weight_scale")
        count = found[1] if len(found) == 2 else 1
        scales = checkpoint.find(stem + "weight_scale", found if found in ((), (1,), (1, 1)) else (outputs, count))
        groups, zeros = self._groups(stem + "weight_g_idx", inputs, count), None
        if zero_name in checkpoint:
            packs_zeros = is_packed and checkpoint.shape_of(zero_name) != found
            zeros_shape = (_num_words(outputs, bits), count) if packs_zeros else found
            zeros = checkpoint.find(zero_name, zeros_shape, [INT32, INT8])

        def integers() -> IntegerTensor:
            middle, saved = np.full((outputs, count), 2 ** (bits - 1), np.float32), zeros.read() if zeros else None
            if saved is not None:
                middle[:] = middle + saved if saved.shape == found else _unpacked(saved.T, bits).T[:outputs]
            unsigned = _unpacked(values(), bits)[:, :inputs] if is_packed else values().view(np.uint8) ^ 128
            return IntegerTensor(
                unsigned, np.broadcast_to(to_float32(scales.read()), (outputs, count)), middle, groups(), bits
            )

        return bits, integers

    def _int32_reader(self, name: str, shape: tuple[int, int]) -> Callable[[], Array]:
        return self._checkpoint.find(name, shape, [INT32]).read

    def _bits(self, name: str, inputs: int, axis: int) -> int:
        """The bits of a packed matrix, from its shape, since they may differ between matrices."""
        found = self._checkpoint.shape_of(name)[axis : axis + 1]
        return next((bits for bits in self._scheme.bits if (_num_words(inputs, bits),) == found), self._scheme.bits[0])

    def _groups(self, name: str, inputs: int, count: int) -> Callable[[], Array]:
        """Gives a reader of each input's group, of `count`: from the tensor `name` (`g_idx`), or else in order."""
        saved = self._checkpoint.find(name, (inputs,), [INT32, INT64]) if name in self._checkpoint else None
        fitting = (size for size in self._scheme.group_sizes if type(size) is int and size > 0)
        size = next((size for size in fitting if -(-inputs // size) == count), -(-inputs // max(1, count)))

        def read() -> Array:
            groups = np.arange(inputs) // size if saved is None else saved.read().astype(np.int64)
            if groups.min() < 0 or groups.max() >= count:
                raise CheckpointError(f"{name} names a group that has no scale: download the checkpoint again.")
            return groups

        return read


def _num_words(count: int, bits: int) -> int:
    """The int32 words that hold `count` values."""
    return -(-count * bits // 32)


def _unpacked(words: Array, bits: int) -> Array:
    """From int32 `[rows, words]` to uint8 `[rows, values]`. A word's lowest bits come first."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    return pairs if bits == 8 else np.stack([pairs & 15, pairs >> 4], 2).reshape(len(pairs), -1)
