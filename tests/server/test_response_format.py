"""Which constraint a body's fields come to."""

import pytest

from spanwise import InvalidInputError
from spanwise.readouts.lark import write_lark
from spanwise.server.openai.protocol import ChatBody
from spanwise.server.openai.response_format import constraint_of
from spanwise.structured_outputs import checked_structure

SET = {"type": "array", "uniqueItems": True}


def grammar_of(**fields):
    constraint = constraint_of(ChatBody(messages=[{"role": "user", "content": "Hi"}], **fields))
    return write_lark(checked_structure(constraint.field, constraint.options), {})


def shaped(schema, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, **more}}}


def test_only_a_response_format_that_is_not_strict_is_relaxed():
    for lenient in (shaped(SET), shaped(SET, strict=False), shaped(SET, strict=None)):
        assert grammar_of(**lenient) == grammar_of(guided_json={"type": "array"})
    for strict in (shaped(SET, strict=True), {"structured_outputs": {"json": SET}}, shaped(SET) | {"guided_json": SET}):
        with pytest.raises(InvalidInputError, match="uniqueItems"):
            grammar_of(**strict)


def test_the_same_constraint_may_come_twice():
    grammar = '%llguidance {}\n\nstart: "a"'
    as_guidance_sends_it = {"guided_grammar": grammar, "structured_outputs": {"grammar": grammar}}
    assert grammar_of(**as_guidance_sends_it, guided_decoding_backend="guidance") == grammar
    assert grammar_of(guided_json='{"const": 1}', **shaped({"const": 1})) == grammar_of(guided_json={"const": 1})
    for other in ({"grammar": 'start: "b"'}, {"regex": grammar}):
        with pytest.raises(InvalidInputError, match="send one"):
            grammar_of(guided_grammar=grammar, structured_outputs=other)
