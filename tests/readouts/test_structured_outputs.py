"""Grammars on a random model, which breaks any rule that is not enforced."""

import json
import math
import re
import shutil
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch

from spanwise import GuidedDecodingParams, InvalidInputError, SamplingParams, StructuredOutputsParams
from spanwise.readouts import grammars
from tests.support import tiny
from tests.support.tiny import EOS, VOCABULARY, greedy, run, script, tokens

TREE = {
    "$defs": {
        "node": {
            "type": "object",
            "properties": {"leaf": {"enum": ["太阳", 3, None]}, "next": {"$ref": "#/$defs/node"}},
            "required": ["leaf"],
            "additionalProperties": False,
        }
    },
    "$ref": "#/$defs/node",
}
TAGS = {
    "triggers": ["<f=", "<call>"],
    "structures": [
        {"begin": "<f=x>", "schema": {"type": "boolean"}, "end": "</f>"},
        {"begin": "<call>", "schema": {"const": 7}, "end": ";"},
    ],
}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    degrees: int = pydantic.Field(ge=-5, le=40)
    note: str = pydantic.Field(max_length=3)


@pytest.fixture(scope="module")
def llm(folder, tmp_path_factory):
    """Its tokenizer has unmarked control tokens, as Qwen's has, and it has a second end-of-sequence id."""
    path = shutil.copytree(folder, tmp_path_factory.mktemp("controls") / "model")
    backend = tiny.byte_level_tokenizer()
    backend.add_tokens(["</think>", "<call>"])
    tiny.save_tokenizer(path, backend)
    return tiny.load(path, override_generation_config={"eos_token_id": [EOS, 0]})


def sample(llm, structure, n=12, max_tokens=150, **options):
    params = SamplingParams(n=n, seed=0, max_tokens=max_tokens, structured_outputs=structure, **options)
    return run(llm, "Say", params).outputs


def ids_of(llm, *texts):
    return [token for text in texts for token in llm.get_tokenizer().encode(text, add_special_tokens=False)]


def steered(llm, structure, ids, **options):
    """What comes of a model that wants to say these tokens."""
    return sample(llm, structure, 1, len(ids), logits_processors=[script(ids)], **options)[0]


@pytest.mark.parametrize("schema", [TREE, json.dumps(TREE), Weather, {}], ids=["dict", "text", "class", "empty"])
def test_stop_implies_valid_and_a_cut_off_says_length(llm, schema):
    outputs = sample(llm, {"json": schema}, 24, 80, logit_bias={EOS: 5})
    expected = Weather.model_json_schema() if schema is Weather else TREE if schema else {}
    stopped = [output for output in outputs if output.finish_reason == "stop"]
    assert len(stopped) >= 3
    for output in stopped:
        jsonschema.validate(json.loads(output.text), expected)
    assert all((o.finish_reason, len(o.token_ids)) == ("length", 80) for o in outputs if o not in stopped)


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"\d{2}/[a-c]太?"}, r"[0-9]{2}/[a-c]太?"),
        ({"choice": ["yes", 'n"o\x7f', "</s>", "😀"]}, 'yes|n"o\x7f|</s>|😀'),
        ({"grammar": 'start: "(" start ")" | DIGIT\nDIGIT: /[0-9]/'}, r"\(*[0-9]\)*"),
        ({"grammar": '# sums\nroot ::= term ("+" term)?\nterm ::= [a-c]'}, r"[a-c](\+[a-c])?"),
        ({"grammar": '%llguidance {}\nstart: <call> "a" <s>'}, "<call>a"),
    ],
)
def test_each_kind(llm, structure, pattern):
    for output in sample(llm, structure):
        assert output.finish_reason == "stop"
        assert re.fullmatch(pattern, output.text)


@pytest.mark.parametrize("kind", ["sentencepiece", "glm"])
def test_other_tokenizers(folder, tmp_path, kind):
    path = Path(__file__).parents[1] / "data" / "glm4v-tiny"
    if kind == "sentencepiece":
        tiny.save_tokenizer(path := shutil.copytree(folder, tmp_path / "model"), tiny.sentencepiece_tokenizer())
    outputs = sample(tiny.load(path), {"regex": " a b 太"})
    assert {(output.text, output.finish_reason) for output in outputs} == {(" a b 太", "stop")}


def test_logprobs_are_taken_after_the_mask_and_before_the_rest(llm, reference):
    allowed, prompt = ids_of(llm, "1", "2", "3"), tiny.random_ids(9)
    params = greedy(1, logprobs=3, logit_bias={allowed[0]: 50}, guided_decoding=GuidedDecodingParams(regex="[1-3]"))
    (entry,) = run(llm, prompt, params).outputs[0].logprobs
    expected = tiny.reference_logits(reference, prompt)[-1, allowed].log_softmax(-1)
    assert [entry[token].logprob for token in allowed] == pytest.approx(expected.tolist(), abs=1e-4)


def test_whitespace_is_bounded_or_as_asked(llm):
    blanks = dict.fromkeys(ids_of(llm, " ", "\n", "\t", "\r"), 50)

    def text(**options):
        (output,) = sample(llm, {"json": {"const": [1]}, **options}, 1, logit_bias=blanks)
        assert json.loads(output.text) == [1]
        return output.text

    assert len(text()) > 3
    assert text(disable_any_whitespace=True) == "[1]"
    assert text(whitespace_pattern=r"\t\t") == "[\t\t1\t\t]"


@pytest.mark.parametrize("options", [{}, {"disable_additional_properties": True}])
def test_other_keys_come_only_where_the_schema_allows_them(llm, options):
    inner, text = {"type": "object", "properties": {"b": {"type": "null"}}}, '{"a":{"c":1}}'
    for more, is_admitted in (({}, False), ({"additionalProperties": True}, True)):
        schema = {"type": "object", "properties": {"a": inner | more}}
        assert (steered(llm, {"json": schema, **options}, ids_of(llm, text)).text == text) == is_admitted
    assert steered(llm, {"json_object": True}, ids_of(llm, "[]")).text[0] == "{"


@pytest.mark.parametrize(
    ("stop", "reason"), [("per", "length"), (" 太", "stop"), ("阳", "length"), ("r 太阳", "length")]
)
def test_a_stop_string_may_cut_inside_a_token_or_far_back(llm, stop, reason):
    output = steered(llm, {"regex": "The keeper( 太阳系)?"}, ids_of(llm, "The keeper 太阳系"), stop=stop)
    assert (output.text, output.finish_reason) == ("The keeper 太阳系".partition(stop)[0], reason)


def test_an_ending_comes_only_where_the_text_is_valid(llm):
    (comma,), digits = ids_of(llm, ","), {"regex": "[0-9]{3,5}"}

    def end(**options):
        (output,) = sample(llm, digits, 1, **options)
        return len(output.text), output.finish_reason, output.stop_reason

    assert end(logit_bias={EOS: 50}) == (3, "stop", None)
    assert end(logit_bias={0: 50}) == (3, "stop", 0)
    assert end(logit_bias={comma: 50}, stop_token_ids=[comma]) == (3, "stop", comma)
    assert end(logit_bias={EOS: 50}, min_tokens=4) == (4, "stop", None)
    assert end(logit_bias={EOS: 50}, min_tokens=9) == (5, "stop", None)
    assert end(logit_bias={EOS: 50}, ignore_eos=True, max_tokens=5) == (5, "stop", None)
    for text, reason in (("12", "length"), ("123", "stop")):
        output = steered(llm, digits, ids_of(llm, text + "9"), stop="9")
        assert (output.text, output.finish_reason, output.stop_reason) == (text, reason, "9")


def test_a_processor_cannot_lift_the_mask(llm):
    def favour_the_last(output_ids, logits):
        return torch.arange(VOCABULARY, dtype=torch.float32)  # the tokenizer lacks the last ones

    (output,) = sample(llm, {"regex": "(?s).{4}"}, 1, logits_processors=[favour_the_last], temperature=0)
    assert len(output.text) == 4
    assert max(output.token_ids) < len(llm.get_tokenizer())


def test_bans_that_leave_no_token_are_refused_or_fail_one_request(llm):
    a, b = ids_of(llm, "a", "b")
    for options in ({"allowed_token_ids": [b]}, {"logit_bias": {a: -math.inf}}, {"stop_token_ids": [a]}):
        with pytest.raises(InvalidInputError, match="rule out every token"):
            sample(llm, {"choice": ["ab"]}, **options)
    params = [greedy(4, structured_outputs={"choice": ["ab"]}, allowed_token_ids=[a]), greedy(4)]
    failed, other = llm.generate(["x", "y"], params, use_tqdm=False)
    assert (failed.outputs[0].finish_reason, tokens(failed), len(tokens(other))) == ("error", [a], 4)


def test_the_grammar_starts_after_the_marker(llm):
    structure = {"choice": ["yes"], "after": "</think>"}
    for marker in (["</think>"], ["<", "</th", "ink", ">"]):
        output = steered(llm, structure, ids_of(llm, "no", *marker, "x", "x", "x"))
        assert (output.text, output.finish_reason) == (f"no{''.join(marker)}yes", "stop")
    assert steered(llm, structure, [*ids_of(llm, "no"), EOS]).finish_reason == "length"
    assert len(ids_of(llm, " the")) == 1  # it would run past the marker
    assert steered(llm, {"choice": ["yes"], "after": " th"}, ids_of(llm, " the")).text != " the"


@pytest.mark.parametrize(
    ("parts", "admitted"),
    [
        (["no tags </think> here"], True),
        (["a <f=x>true</f> b <call>7; c"], True),
        (["<ca", "ll>7;"], True),
        (["a <f=y>true</f>"], False),
        (["a <f=x>1</f>"], False),
        (["a <call>8;"], False),
        (["<ca", "ll>8;"], False),
        (["a <call>7"], False),
    ],
)
def test_structural_tags(llm, parts, admitted):
    output = steered(llm, {"structural_tag": json.dumps(TAGS)}, [*ids_of(llm, *parts), EOS])
    assert ((output.text, output.finish_reason) == ("".join(parts), "stop")) == admitted


@pytest.mark.parametrize(
    ("structure", "cause"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"schema": {}}, "structured_outputs has the unknown key 'schema': use json"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": [1]}, "a JSON schema"),
        ({"json": {"type": "float"}}, "float"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json": {"$ref": "#/$defs/none"}}, "none"),
        ({"json": {"type": "string", "format": "isbn"}}, "cannot be enforced: the format .isbn"),
        ({"json": {"items": {"enum": [1, 2**60 + 1]}}}, "would be rounded"),
        ({"json": {"enum": []}}, "unsatisfiable"),
        ({"json": {"x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"regex": "(a"}, "unclosed"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": ""}, "empty string"),
        ({"regex": "a", "whitespace_pattern": " "}, "whitespace_pattern"),
        ({"regex": "a", "after": ""}, "after"),
        ({"regex": "a", "backend": "other"}, "backend"),
        ({"choice": []}, "at least one"),
        ({"choice": ["a" * (1 << 20)]}, "smaller"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: start"}, "no first token"),
        ({"grammar": "start: <|unknown|>"}, "unknown"),
        ({"grammar": 'root ::= "a'}, "GBNF"),
        ({"structural_tag": {"format": {}}}, "structures"),
        ({"structural_tag": TAGS | {"triggers": ["<f="]}}, "triggers"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_the_cause(llm, structure, cause):
    with pytest.raises(InvalidInputError, match=cause):
        sample(llm, structure)


def test_a_grammar_that_would_end_the_process_is_refused_and_a_large_one_works(llm):
    links = {f"d{at}": {"type": "array", "items": {"$ref": f"#/$defs/d{at + 1}"}} for at in range(9000)}
    rules = "start: <call> a0\n" + "".join(f'a{at}: "x" a{at + 1}\n' for at in range(40000)) + 'a40000: "y"'
    for structure in ({"json": {"$defs": links | {"d9000": {}}, "$ref": "#/$defs/d0"}}, {"grammar": rules}):
        with pytest.raises(InvalidInputError, match="too deep"):
            sample(llm, structure)
    words = [f"word {number}." for number in range(2000)]
    assert {output.text for output in sample(llm, {"choice": words})} <= set(words)


def test_a_grammar_needs_a_tokenizer(folder):
    with pytest.raises(InvalidInputError, match="structured_outputs"):
        run(tiny.load(folder, skip_tokenizer_init=True), [5], greedy(structured_outputs={"regex": "a"}))


def test_compiled_grammars_are_kept_up_to_a_bound(llm, monkeypatch):
    built, build = [], grammars.Grammars._build
    monkeypatch.setattr(grammars.Grammars, "_build", lambda *arguments: built.append(1) or build(*arguments))
    for number in (0, 0, *range(1, grammars.MAX_KEPT_GRAMMARS + 1), 0):
        llm._engine.input_processor.request(
            "", [5], greedy(structured_outputs=StructuredOutputsParams(regex=f"kept{number}"))
        )
    assert len(built) == grammars.MAX_KEPT_GRAMMARS + 2
