"""Follows llguidance's masks byte by byte, with no model."""

import json

import numpy as np

from spanwise import StructuredOutputsParams
from spanwise.readouts.lark import write_lark
from spanwise.readouts.matchers import index_tokens, new_matcher

END = 256
BYTES = index_tokens([bytes([byte]) for byte in range(END)], [])
FAVOURED = set(b'"}],:0a1b')  # they end values, and spell the keys that the tests list


def compiled(schema):
    """By the path that a request takes, which simplifies the schema strictly."""
    matcher = new_matcher(BYTES, write_lark(StructuredOutputsParams(json=schema, disable_any_whitespace=True), {}))
    assert not matcher.is_error(), matcher.get_error()
    assert not matcher.get_grammar_warnings()
    return matcher


def can_write(matcher, value):
    matcher, text = matcher.deep_copy(), json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def random_texts(start, random, count, max_bytes=300):
    """Returns the texts of the walks that ended in time, and fails at a dead end."""
    texts = []
    for _ in range(count):
        matcher, text = start.deep_copy(), bytearray()
        while len(text) < max_bytes:
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), f"a dead end after {text}: {matcher.get_error()}"
            allowed = np.flatnonzero(bits[:END]).tolist()
            if bits[END] and (not allowed or random.random() < 0.4):
                texts.append(text.decode())
                break
            favoured = [byte for byte in allowed if byte in FAVOURED]
            text.append(random.choice(favoured if favoured and random.random() < 0.6 else allowed))
            matcher.consume_token(text[-1])
    return texts
