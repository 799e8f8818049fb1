"""The container's reader, against the `gguf` package, and on damaged files."""

import contextlib
import os
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwise.core.errors import CheckpointError
from spanwise.kernels.formats.blocks import BLOCK_TYPES
from spanwise.loading.gguf.container import REFUSED_TYPES, open_gguf
from spanwise.loading.loader import load_model
from spanwise.options import EngineArgs
from tests.support.gguf_files import TYPE, write
from tests.support.tiny import load

VALUE = gguf.GGUFValueType
ONES = np.ones((2, 32), np.float32)


def test_every_kind_of_value_is_read(tmp_path):
    integers = {VALUE.UINT8: 255, VALUE.INT8: -128, VALUE.UINT16: 65535, VALUE.INT16: -3, VALUE.UINT32: 2**32 - 1}
    integers |= {VALUE.INT32: -(2**31), VALUE.UINT64: 2**64 - 1, VALUE.INT64: -(2**63)}
    values = integers | {VALUE.FLOAT32: 0.75, VALUE.FLOAT64: 0.1, VALUE.BOOL: True, VALUE.STRING: "太阳\0"}
    writer = gguf.GGUFWriter(path := tmp_path / "values.gguf", "llama")
    for kind, value in values.items():
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}S", [value] * 3, VALUE.ARRAY, kind)
    writer.add_float32("rounded", 0.7)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    expected = {kind.name: value for kind, value in values.items()}
    expected |= {f"{name}S": [value] * 3 for name, value in expected.items()}
    assert open_gguf(path).metadata == expected | {"general.architecture": "llama", "rounded": 0.7}


@pytest.mark.parametrize("alignment", [32, 4096])
def test_each_types_bytes_are_those_that_the_package_reads(tmp_path, alignment):
    draw, tensors = np.random.default_rng(0), {}
    for kind in map(TYPE, BLOCK_TYPES):
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        tensors[kind.name] = draw.integers(0, 256, (3, 512 // weights * size), np.uint8), kind
    path = write(tmp_path / "types.gguf", {"general.alignment": alignment}, tensors)
    found, expected = open_gguf(path).tensors, gguf.GGUFReader(path).tensors
    assert list(found) == [tensor.name for tensor in expected]
    for tensor in expected:
        assert found[tensor.name].shape == (3, 512)
        blocks = found[tensor.name].lazy((1, 512), part=2).blocks
        assert blocks.type.name == tensor.tensor_type.name
        assert np.array_equal(blocks.read(), tensor.data[2:])


def test_no_page_of_the_file_stays_mapped(file):
    with load(file):
        assert str(file) not in Path("/proc/self/maps").read_text()


def test_the_names_of_refused_types_are_the_packages():
    assert all(REFUSED_TYPES[kind] == kind.name for kind in TYPE if kind in REFUSED_TYPES)


def record(name, shape=(32, 2), kind=0, offset=0):
    return struct.pack(f"<Q1sI{len(shape)}QIQ", 1, name, len(shape), *shape, kind, offset)


def key(kind, value):
    return struct.pack("<Q1sI", 1, b"k", kind) + value


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"GGUF", b"<htm", "does not start with GGUF"),
        (b"GGUF\3", b"GGUF\1", "version 1"),
        (b"GGUF\3\0\0\0", b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\3\0\0\0\2\0\0\0\0", b"GGUF\3\0\0\0\2\0\0\0\1", "declares 4294967298 tensors"),
        (key(9, struct.pack("<IQ", 8, 1)), key(9, struct.pack("<IQ", 8, 2**40)), "over 4194304 items"),
        (key(9, struct.pack("<IQQ", 8, 1, 1)), key(9, struct.pack("<IQQ", 8, 1, 2**63)), "runs past its end"),
        (key(9, b"\x08"), key(9, b"\x09"), "the type 9"),
        (record(b"b", offset=256), record(b"a", offset=256), "twice"),
        (record(b"b", offset=256), record(b"b", offset=224), "'b' overlaps"),
        (record(b"b", offset=256), record(b"b", offset=260), "multiple of 32"),
        (record(b"b", offset=256), record(b"b", (32, 2**50), offset=256), "its tensors need"),
        (record(b"a"), record(b"a", (32, 0)), "none of them empty"),
        (record(b"a"), record(b"a", (1,) * 5), "1 to 4 dimensions"),
        (record(b"a"), record(b"a", kind=12), "fill no Q4_K blocks"),
        (record(b"a"), record(b"\n", kind=19), r"'\\n' .* type IQ1_S, .* Q4_K"),
        (record(b"a"), record(b"a", kind=222), "type 222"),
    ],
)
def test_each_fault_is_named(tmp_path, old, new, cause):
    data = write(path := tmp_path / "faulty.gguf", {"k": ["x"]}, {"a": ONES, "b": ONES}).read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new))
    with pytest.raises(CheckpointError, match=cause) as caught:
        open_gguf(path)
    assert str(path) in str(caught.value)


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    path = write(tmp_path / "cut.gguf", {"k": ["x", "y"], "n": [1.0]}, {"a": ONES})
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(CheckpointError, match=r"cut\.gguf is cut off"):
            open_gguf(path)


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe.gguf")
    for name, cause in {"pipe.gguf": "not a regular file", "absent.gguf": "No such file"}.items():
        with pytest.raises(CheckpointError, match=cause):
            load(tmp_path / name)


EDITS = st.lists(
    st.tuples(
        st.booleans(),
        st.integers(0, 1 << 16),
        st.binary(min_size=1, max_size=4) | st.sampled_from([b"\0", b"\1", b"\xff" * 4, b"\xff" * 8, b"\0" * 8]),
    ),
    min_size=1,
    max_size=3,
)


@settings(max_examples=300)
@given(edits=EDITS)
def test_a_changed_header_loads_or_is_refused(file, edits):
    """Half of the edits fall among the settings, which are a small part of it."""
    data = bytearray(file.read_bytes())
    ends = data.index(b"tokenizer.ggml.tokens"), min(tensor.start for tensor in open_gguf(file).tensors.values())
    for anywhere, place, replacement in edits:
        at = place % ends[anywhere]
        data[at : at + len(replacement)] = replacement
    (path := file.with_name("changed")).with_suffix(".gguf.tmp").write_bytes(data)
    with contextlib.suppress(CheckpointError):
        assert load_model(EngineArgs(path.with_suffix(".gguf.tmp"))).shape.num_layers == 2
