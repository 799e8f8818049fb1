"""Large inputs and replies are handled a piece at a time, and must come out as they would whole."""

import base64
import io
import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import from_json

from spanwise.prompts.media import base64_text, wire
from spanwise.server.http import json_reader, json_writer, limits
from spanwise.server.http.json_writer import Deferred, Shared, array, base64_json, items, json_pieces, tensor_json

TEXTS = st.text(st.sampled_from('ab ,:"\\[]{}\né水🌊'), max_size=60)
SCALARS = st.none() | st.booleans() | st.integers(-99, 10**6) | st.floats(allow_nan=False) | TEXTS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=6) | st.dictionaries(TEXTS, inner, max_size=4))


def outcome(parse, data):
    try:
        return repr(parse(data))
    except ValueError:
        return "refused"


def written(content):
    return json.loads(b"".join(json_pieces(content)))


@settings(max_examples=400)
@given(VALUES, st.booleans(), st.sampled_from([None, 0, 3]), st.integers(26, 50), st.data())
def test_json_in_pieces_is_read_or_refused_as_it_is_whole(value, escaped, indent, piece, data):
    text = bytearray(json.dumps(value, ensure_ascii=escaped, indent=indent).encode())
    with patch.object(json_reader, "PIECE", piece):
        assert json_reader.parse_json(b"---" + text, 3) == value
        at = data.draw(st.integers(0, len(text)))
        text[at : at + data.draw(st.integers(0, 2))] = data.draw(
            st.sampled_from([b"", *(bytes([c]) for c in b',:"\\[]{}\xff')])
        )
        assert outcome(json_reader.parse_json, text) == outcome(from_json, text)


@pytest.mark.parametrize(
    ("limit", "value", "named"),
    [("MAX_JSON_VALUES", [1] * 200, "100 values"), ("MAX_JSON_OBJECTS", [[], "", {}] * 40, "100 lists")],
)
def test_values_are_counted_but_not_the_marks_inside_strings(monkeypatch, limit, value, named):
    monkeypatch.setattr(json_reader, "PIECE", 64)
    monkeypatch.setattr(limits, limit, 100)
    with pytest.raises(ValueError, match=named):
        json_reader.parse_json(json.dumps(value).encode())
    assert json_reader.parse_json(json.dumps(texts := ["[{,," * 10] * 40).encode()) == texts


@given(st.binary(max_size=90), st.integers(1, 20), st.booleans())
def test_base64_in_pieces(data, piece, strict):
    with patch.object(base64_text, "PIECE", piece):
        text = "data:," + base64.encodebytes(data).decode().replace("\n", "\r\n")
        assert base64_text.decode_base64("field", text, 6, strict) == data
    assert base64.b64decode(written(base64_json(data[at : at + piece] for at in range(0, len(data), piece)))) == data


@given(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.integers(1, 30))
def test_tensors_in_pieces(shape, piece):
    tensor = torch.randn(shape).numpy()
    with patch.object(json_writer, "NUMBERS_PER_PIECE", piece), patch.object(wire, "CHUNK", piece):
        assert written({"states": tensor_json(tensor)}) == {"states": tensor.tolist()}
        assert np.array_equal(wire.decode_tensor("field", tensor.tolist()), tensor)
        np.save(file := io.BytesIO(), tensor)
        assert b"".join(wire.npy_chunks(tensor)) == file.getvalue()


def test_a_shared_part_is_made_once_and_stands_in_every_place():
    made = []
    shared = Shared(items(made.append(number) or number for number in range(3)), uses=3)
    choices = array(items({"own": array(shared, items(range(count))), "none": array()} for count in range(3)))
    assert written([choices, Deferred([b"7"])]) == [
        [{"own": [0, 1, 2, *range(count)], "none": []} for count in range(3)],
        7,
    ]
    assert made == [0, 1, 2]
