"""Parses a reply in chunks."""

from itertools import pairwise

from spanwise.replies.parser import ReplyParser


def parsed_reply(form, text, cuts=()):
    """The reasoning, the content, and each call's name and arguments."""
    parser, said, calls = ReplyParser(form), {"reasoning": "", "content": ""}, []
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    for at, (start, end) in enumerate(pairwise(edges)):
        for kind, delta in parser.feed(text[start:end], is_last=at == len(edges) - 2):
            assert delta
            if kind == "call":
                calls.append([delta, ""])
            elif kind == "arguments":
                calls[-1][1] += delta
            else:
                said[kind] += delta
    return said["reasoning"], said["content"], calls
