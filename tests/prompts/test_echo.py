"""Echoed tokens, on a tokenizer that adds a BOS and a space."""

from itertools import accumulate

from tests.support import serving, tiny
from tests.support.serving import COMPLETE


def test_echoed_tokens_and_offsets_join_to_the_echoed_text(folder, tmp_path):
    tiny.save_tokenizer(tmp_path, tiny.sentencepiece_tokenizer())
    say_b = {"echo": True, "logprobs": 1, "max_tokens": 2, "allowed_token_ids": [263]}
    cases = [
        ({"prompt": "a b"}, ["", "a", " b"]),
        ({"prompt": "é b"}, ["", "", "", "é", " b"]),
        ({"prompt": "a b", "add_special_tokens": False}, ["a", " b"]),
        ({"prompt": "a b", "truncate_prompt_tokens": 1}, ["b"]),
        ({"prompt": [1, 262, 3 + 0xC3]}, ["<s>", " a", "\ufffd"]),
    ]
    with serving.serve(folder, "--tokenizer", str(tmp_path)) as server:
        for ask, echoed in cases:
            tokens = [*echoed, " b", " b"]
            offsets = list(accumulate(map(len, tokens[:-1]), initial=0))
            for replies in ([server.post(COMPLETE, **ask, **say_b)], server.stream(COMPLETE, **ask, **say_b)):
                choices = [choice for reply in replies for choice in reply["choices"]]
                found, places, tops = (
                    [item for choice in choices for item in choice["logprobs"][name]]
                    for name in ("tokens", "text_offset", "top_logprobs")
                )
                assert (found, places) == (tokens, offsets)
                assert "".join(choice["text"] for choice in choices) == "".join(tokens)
                assert all(token in top for token, top in zip(tokens[1:], tops[1:], strict=True))
