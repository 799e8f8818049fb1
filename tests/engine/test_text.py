"""Detokenising, stop strings and streamed outputs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spanwise.engine.detokenizer import TextStream
from spanwise.prompts.tokenizers.files import BYTE_OF
from spanwise.sampling_params import RequestOutputKind
from tests.support import tiny
from tests.support.tiny import EOS, greedy, load, run, script, seeded


@pytest.fixture(scope="module")
def shared(folder):
    return load(folder)


def stream(llm, prompt, params):
    engine = llm._engine
    return list(engine.run([engine.input_processor.request("streamed", prompt, params)]))


def say(llm, ids, **options):
    """The plain output and the streamed chunks of a model that says these tokens."""
    params = greedy(len(ids), logits_processors=[script(ids)], output_kind=RequestOutputKind.DELTA, **options)
    return run(llm, "a", params).outputs[0], [result.outputs[0].text for result in stream(llm, "a", params)]


@given(st.lists(st.integers(0, tiny.VOCABULARY - 1), min_size=1, max_size=12), st.booleans())
def test_any_tokens_stream_to_their_one_shot_decoding(shared, tokenizer, ids, skip):
    output, chunks = say(shared, ids, skip_special_tokens=skip)
    assert output.text == "".join(chunks) == tokenizer.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("unit", [b"\xef\xbf\xbd", b"\xe4", b"\x80"])
def test_a_run_of_broken_characters_is_not_held_back(shared, tokenizer, unit):
    spelling = {byte: character for character, byte in BYTE_OF.items()}
    ids = tokenizer.convert_tokens_to_ids([spelling[byte] for byte in unit]) * 50
    output, chunks = say(shared, ids)
    assert output.text == "\ufffd" * 50
    assert max(map(len, chunks)) <= 2


def test_chunks_hold_whole_characters(shared, tokenizer):
    ids = tokenizer.encode("水🌊太阳系", add_special_tokens=False)
    output, chunks = say(shared, ids, logprobs=0)
    assert [chunk for chunk in chunks if chunk] == ["水", "🌊", "太阳", "系"]
    assert "".join(entry[id].decoded_token for entry, id in zip(output.logprobs, ids, strict=True)) == "水🌊太阳系"
    assert say(shared, ids[:5])[0].text == "水\ufffd"


@given(
    words=st.lists(st.sampled_from(["the", " keeper", " ", "e", "水"]), min_size=1, max_size=8),
    stop=st.sampled_from(["ee", "e k", "r水", "pere", "水", "the the"]),
    include=st.booleans(),
)
def test_no_part_of_a_stop_string_is_sent_and_nothing_else_is_lost(shared, tokenizer, words, stop, include):
    text = "".join(words)
    ids = tokenizer.encode(text, add_special_tokens=False)
    output, chunks = say(shared, ids, stop=["never said", stop], include_stop_str_in_output=include)
    before, matched, _ = text.partition(stop)
    assert output.text == "".join(chunks) == before + matched * include
    assert (output.finish_reason, output.stop_reason) == (("stop", stop) if matched else ("length", None))


def test_min_tokens_defers_stop_strings(shared, tokenizer):
    ids = tokenizer.encode("x,y,z,", add_special_tokens=False)
    assert say(shared, ids, stop=",", min_tokens=2)[0].text == "x,y"


def test_a_stop_token_is_in_the_ids_and_not_in_the_text(shared, tokenizer):
    x, y = tokenizer.encode("xy", add_special_tokens=False)
    output, _ = say(shared, [x, y, x], stop_token_ids=[y])
    assert (output.token_ids, output.text, output.stop_reason) == ([x, y], "x", y)
    assert say(shared, [x, y], stop_token_ids=[y], include_stop_str_in_output=True)[0].text == "xy"
    assert say(shared, [x, EOS, y], ignore_eos=False, skip_special_tokens=False)[0].text == "x"
    assert say(shared, [x, y], detokenize=False)[0].text == ""


def test_sentencepiece_words_keep_their_spaces(folder, tmp_path):
    tokenizer = tiny.save_tokenizer(tmp_path, tiny.sentencepiece_tokenizer())
    llm = load(folder, tokenizer=tmp_path)
    ids = tokenizer.encode("b ab 水", add_special_tokens=False)
    spaced, bare = tokenizer.convert_tokens_to_ids(["▁b", "b"])
    output, chunks = say(llm, ids, logprob_token_ids=[spaced, bare])
    assert output.text == "".join(chunks) == " b ab 水"
    assert [output.logprobs[1][id].decoded_token for id in (spaced, bare)] == [" b", "b"]
    detokenizer = llm._engine.input_processor.detokenizer
    assert b"".join(map(detokenizer.bytes_of, ids)) == " b ab 水".encode()
    assert "".join(map(TextStream(detokenizer, continues=False).add, ids)) == "b ab 水"


def test_each_choice_streams_to_its_own_end(shared):
    options = {"n": 3, "stop_token_ids": list(range(3, 30)), "logprobs": 1, "prompt_logprobs": 0}
    plain = run(shared, "The keeper", seeded(40, **options))
    assert len({len(output.token_ids) for output in plain.outputs}) > 1
    deltas = stream(shared, "The keeper", seeded(40, output_kind=RequestOutputKind.DELTA, **options))
    assert [delta.finished for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    assert [delta.prompt_logprobs for delta in deltas] == [plain.prompt_logprobs] + [None] * (len(deltas) - 1)
    for expected in plain.outputs:
        parts = [output for delta in deltas for output in delta.outputs if output.index == expected.index]
        assert "".join(part.text for part in parts) == expected.text
        assert [entry for part in parts for entry in part.logprobs] == expected.logprobs
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [expected.finish_reason]
    assert stream(shared, "The keeper", seeded(40, **options))[-1].outputs == plain.outputs
