import base64
import collections
import datetime
import io
import struct
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwise import InvalidInputError
from spanwise.prompts.media.wire import decode_tensor
from spanwise.utils.float_arrays import finite_copy
from tests.support.serving import wire

VALUES = torch.arange(24.0).reshape(4, 6)


def encoded(data):
    return base64.b64encode(data).decode()


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def rewritten(tensor, compression=zipfile.ZIP_STORED, edit=lambda name, data: data):
    source, buffer = zipfile.ZipFile(io.BytesIO(base64.b64decode(wire(tensor)))), io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name in source.namelist():
            archive.writestr(name, edit(name, source.read(name)))
    return encoded(buffer.getvalue())


@pytest.mark.parametrize(
    "value",
    [
        *(wire(VALUES.to(dtype)) for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.float32)),
        wire(torch.nn.Parameter(VALUES)),
        wire(VALUES.T.contiguous().T),
        wire(torch.cat([VALUES, VALUES])[4:]),
        rewritten(VALUES),
        base64.encodebytes(npy(VALUES.numpy())).decode(),
        encoded(npy(np.asfortranarray(VALUES.numpy().astype(">f2")))),
        encoded(safetensors.torch.save({"rows": VALUES.bfloat16()})),
        VALUES.int().tolist(),
    ],
    ids=lambda _: "",
)
def test_each_format_gives_the_values(value):
    assert np.array_equal(finite_copy("field", decode_tensor("field", value)), VALUES.numpy())


def test_eight_bit_floats():
    values = VALUES.to(torch.float8_e4m3fn)
    assert np.array_equal(finite_copy("field", decode_tensor("field", wire(values))), values.float().numpy())


class Tripwire:
    built = False

    def __reduce__(self):
        return trip, ()


def trip():
    Tripwire.built = True


@pytest.mark.parametrize(
    "value",
    [
        wire(Tripwire()),
        wire(datetime.date(2020, 1, 1)),
        wire(collections.OrderedDict(rows=VALUES)),
        wire((VALUES,)),
        wire(VALUES.to_sparse()),
        wire(torch.zeros(1, 6).expand(10**9, 6)),
        rewritten(VALUES, zipfile.ZIP_DEFLATED),
        rewritten(VALUES, edit=lambda name, data: data[:8] if name.endswith("data/0") else data),
        encoded(npy(np.array([Tripwire()]))),
        encoded(npy(VALUES.numpy()).replace(b"(4, 6), }      ", b"(4000000, 6), }")),
        encoded(safetensors.torch.save({"a": VALUES, "b": VALUES + 1})),
        encoded(struct.pack("<Q", 2**60) + b"{}"),
        [[1.0], [1.0, 2.0]],
        [["1.0"]],
        [[True]],
        [[10**400]],
        None,
    ],
    ids=lambda _: "",
)
def test_anything_else_is_refused_and_never_built(value):
    with pytest.raises(InvalidInputError, match="field cannot be read"):
        decode_tensor("field", value)
    assert not Tripwire.built


@settings(max_examples=500)
@given(st.integers(0, 150), st.binary(min_size=1, max_size=3))
def test_a_damaged_description_gives_a_tensor_within_its_data_or_a_refusal(at, noise):
    def damage(name, data):
        return data[:at] + noise + data[at + len(noise) :] if name.endswith(".pkl") else data

    try:
        tensor = decode_tensor("field", rewritten(VALUES, edit=damage))
    except InvalidInputError:
        return
    assert tensor.nbytes <= VALUES.nbytes
