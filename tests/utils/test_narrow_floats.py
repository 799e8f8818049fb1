"""NumPy's conversions of bfloat16 and fp8, against PyTorch's."""

import numpy as np
import pytest
import torch

from spanwise.utils.narrow_floats import BFLOAT16, FP8_E4M3, FP8_E5M2, from_float32, to_float32

pytestmark = pytest.mark.parametrize(
    ("dtype", "reference"),
    [(BFLOAT16, torch.bfloat16), (FP8_E4M3, torch.float8_e4m3fn), (FP8_E5M2, torch.float8_e5m2)],
    ids=["bfloat16", "fp8_e4m3", "fp8_e5m2"],
)


def test_every_bit_pattern_decodes_as_in_pytorch(dtype, reference):
    bits = np.arange(256**dtype.itemsize).astype(dtype[0]).reshape(16, -1)
    expected = torch.from_numpy(bits.view(np.uint8)).view(reference).float().numpy()
    np.testing.assert_array_equal(to_float32(bits.view(dtype).T), expected.T)


def test_ties_and_their_neighbours_round_as_in_pytorch(dtype, reference):
    upper_halves = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    values = (upper_halves | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    values = values[np.isfinite(values)]
    in_range = values.clip(-448, 448) if dtype == FP8_E4M3 else values  # not every version of PyTorch saturates
    expected = torch.from_numpy(in_range).to(reference).view(torch.uint8).numpy()
    np.testing.assert_array_equal(from_float32(values, dtype).view(np.uint8), expected)
