"""Any conversation fits any chat template, and loses no text."""

import io
import re
from base64 import b64encode
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwise.prompts.chat.conversation import Conversation
from spanwise.prompts.chat.dialect import dialect_of
from spanwise.prompts.media.sources import Sources
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from tests.support import templates, tiny

CALLS = "{% for c in m.tool_calls or [] %}<{{ c.function.name }} {{ c.function.arguments | tojson }}>{% endfor %}"
TURN = "[{{ m.role }}]{{ m.content }}" + CALLS
TOOLS = [{"type": "function", "function": {"name": "w0w"}}]


def template(turn=TURN, condition="true", refuses="false", tools="{{ tools | tojson if tools }}"):
    check = "{{ raise_exception('no') if " + refuses + " }}"
    return tools + "{% for m in messages %}" + check + "{% if " + condition + " %}" + turn + "{% endif %}{% endfor %}"


TEMPLATES = {
    "any role": template(),
    "four roles": template(condition="m.role in ('system', 'user', 'assistant', 'tool')"),
    "one system message": template(refuses="m.role == 'system' and not loop.first"),
    "drops a late system message": template(condition="m.role != 'system' or loop.first"),
    "alternating": template(refuses="(m.role == 'user') != (loop.index0 % 2 == 0) or not m.content"),
    "parts": template("[{{ m.role }}]{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "first part": template("[{{ m.role }}]{{ m.content[0].text }}"),
    "calls or text": template("[{{ m.role }}]{{ m.content if not m.tool_calls }}" + CALLS),
    "first call": template("[{{ m.role }}]{{ m.content }}{{ m.tool_calls[0] | tojson if m.tool_calls }}"),
    "arguments as text": template(TURN.replace("c.function.arguments | tojson", "'' + c.function.arguments")),
    "last message": "{{ messages[-1].content }}",
    "tools in a message": template("[{{ m.role }}]{{ m.content }}{{ m.tools }}", tools=""),
    "described tools": template(tools="{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}"),
}
KINDS = ["system", "developer", "user", "assistant", "critic", "parts", "silence", "call", "calls and text", "tool"]


@pytest.fixture(scope="module")
def own_tokenizer(folder):
    return Tokenizer(folder)


def rendered(tokenizer, messages, source, tools=None, **options):
    return Conversation(messages, source, tools=tools, **options).render(tokenizer, None, Sources()).parts[0]


def conversation(kinds):
    """Messages of these kinds, in which every text is a word of its own."""
    words, messages = (f"w{number}w" for number in count(1)), []
    for kind in kinds:
        message = {"role": kind, "content": next(words)}
        if kind == "parts":
            message = {"role": "user", "content": [{"type": "text", "text": next(words)} for _ in "ab"]}
        elif kind == "silence":
            message = {"role": "assistant", "content": ""}
        elif kind.startswith("call"):
            arguments = [f'{{"a": "{next(words)}"}}', f'{{"cut": "{next(words)}'][: 1 + (kind != "call")]
            calls = [{"id": f"c{at}", "function": {"name": "w0w", "arguments": a}} for at, a in enumerate(arguments)]
            message = {"role": "assistant", "content": None if kind == "call" else next(words), "tool_calls": calls}
        elif kind == "tool":
            message["tool_call_id"] = "c0"
        messages.append(message)
    return messages


def assert_nothing_is_lost(tokenizer, kinds, source, tools):
    messages = conversation(kinds)
    text = rendered(tokenizer, messages, source, tools)
    assert not [word for word in re.findall(r"w\d+w", str([messages, tools])) if word not in text]
    assert "'type': 'text'" not in text


@settings(max_examples=40)
@given(st.lists(st.sampled_from(KINDS), min_size=1, max_size=7), st.sampled_from([None, TOOLS]))
def test_no_text_is_lost(own_tokenizer, kinds, tools):
    for source in TEMPLATES.values():
        assert_nothing_is_lost(own_tokenizer, kinds, source, tools)


@pytest.mark.parametrize(
    ("name", "kinds", "expected"),
    [
        ("any role", ["user", "user", "system", "critic"], "[user]w1w[user]w2w[system]w3w[critic]w4w"),
        ("four roles", ["developer", "critic"], "[system]w1w[user]critic:\nw2w"),
        ("one system message", ["system", "developer", "user", "system"], "[system]w1w\nw2w[user]w3w[user]w4w"),
        ("alternating", ["system", "user", "user"], "[user]w1w\nw2w\nw3w"),
        ("alternating", ["assistant", "user"], "[user]...[assistant]w1w[user]w2w"),
        ("parts", ["user"], "[user]w1w"),
        ("calls or text", ["calls and text"], '[assistant]w4w[assistant]<w0w {"a": "w2w"}><w0w {"invalid_json": '),
        ("arguments as text", ["call"], '[assistant]<w0w {"a": "w2w"}>'),
    ],
)
def test_a_conversation_gets_only_the_rewrites_that_it_needs(own_tokenizer, name, kinds, expected):
    assert rendered(own_tokenizer, conversation(kinds), TEMPLATES[name]).startswith(expected)


def test_a_final_message_is_continued_in_a_template_that_reads_one_part(own_tokenizer):
    ending = {"add_generation_prompt": False, "continue_final_message": True}
    text = rendered(own_tokenizer, conversation(["user", "assistant"]), TEMPLATES["first part"], **ending)
    assert text == "[user]w1w[assistant]w2w"


def test_a_vision_template_gets_a_string_where_it_would_print_a_list(own_tokenizer):
    parts = "{% for part in m.content %}{{ '<i>' if part.type == 'image' else part.text }}{% endfor %}"
    source = template("[{{ m.role }}]{% if m.role == 'user' %}" + parts + "{% else %}{{ m.content }}{% endif %}")
    messages = conversation(["system", "user", "tool"])
    for message in messages[1:]:
        message["content"] = [message["content"], {"type": "image_url", "image_url": message["role"]}]
    prompt = Conversation(messages, source).render(own_tokenizer, "<i>", Sources())
    assert prompt.parts == ["[system]w1w[user]w2w<i>[user]<tool_response>\nw3w<i></tool_response>"]
    assert prompt.images == ["user", "tool"]


def test_a_vision_template_sees_that_a_call_comes_with_no_text(own_tokenizer):
    parts = "{% if m.content is string %}{{ m.content }}{% else %}{{ m.content | join(attribute='text') }}{% endif %}"
    source = template("{# 'image' #}" + parts + "{{ '|' if m.content }}" + CALLS)
    prompt = Conversation(conversation(["user", "call"]), source).render(own_tokenizer, "<i>", Sources())
    assert prompt.parts == ['w1w|<w0w {"a": "w3w"}>']


def test_a_template_that_keeps_no_text_is_refused(own_tokenizer):
    with pytest.raises(ValueError, match="drops the text"):
        rendered(own_tokenizer, conversation(["user"]), "{{ messages | length }}")


@pytest.mark.parametrize(("kind", "remedy"), [("video_url", "frames as images"), ("input_audio", "transcript")])
def test_video_and_audio_are_refused_by_name(own_tokenizer, kind, remedy):
    with pytest.raises(ValueError, match=f"{kind}.*{remedy}"):
        rendered(own_tokenizer, [{"role": "user", "content": [{"type": kind}]}], tiny.TEMPLATE)


@pytest.mark.parametrize(("sent", "shown"), [('{"a":1.50}', '{"a":1.50}'), ('{"a":"\\u00e9"}', '{"a": "é"}')])
def test_arguments_keep_their_spacing_but_not_a_clients_escapes(own_tokenizer, sent, shown):
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": sent}}]}]
    for name in ("any role", "arguments as text"):
        assert rendered(own_tokenizer, messages, TEMPLATES[name]) == f"[assistant]<f {shown}>"


def test_older_and_rarer_fields_reach_the_model(own_tokenizer):
    messages = [
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": {"degrees": 17}},
    ]
    text = rendered(own_tokenizer, messages, TEMPLATES["any role"], variables={"documents": [{"text": "D"}]})
    assert text == '[assistant]Documents:\n[{"text": "D"}]\n\nNo.[assistant]<f {}>[tool]{"degrees": 17}'


@pytest.mark.parametrize(
    ("around", "markers"),
    [
        ("<m:think>\n{}\n</m:think>", ("<m:think>", "</m:think>")),
        ("<|channel>thought\n{}<channel|>", ("<|channel>thought", "<channel|>")),
        ("<|start|>assistant\n{}<|text|>", None),
    ],
)
def test_the_template_shows_how_reasoning_is_marked(around, markers):
    assert dialect_of(template(around.format("{{ m.reasoning_content }}") + TURN)).reasoning_markers == markers


def pdf(text):
    import pypdf
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def dictionary(**fields):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in fields.items()})

    writer, stream = pypdf.PdfWriter(), DecodedStreamObject()
    page, font = (
        writer.add_blank_page(200, 200),
        dictionary(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Courier")),
    )
    page[NameObject("/Resources")] = dictionary(Font=dictionary(F1=font))
    stream.set_data(f"BT /F1 12 Tf 20 100 Td ({text}) Tj ET".encode())
    page.replace_contents(stream)
    writer.write(buffer := io.BytesIO())
    return buffer.getvalue()


def attached(tokenizer, data, prefix="", **fields):
    part = {"type": "file", "file": {"file_data": prefix + b64encode(data).decode(), **fields}}
    return rendered(tokenizer, [{"role": "user", "content": [part]}], TEMPLATES["any role"])


def test_an_attached_file_is_read_as_text(own_tokenizer):
    assert attached(own_tokenizer, pdf("High tide"), filename="a.pdf") == "[user][a.pdf]\nHigh tide"
    assert attached(own_tokenizer, "é".encode("utf-8-sig"), "data:text/plain;base64,") == "[user]é"
    assert attached(own_tokenizer, "é".encode("cp1252"), "data:text/csv;charset=windows-1252;base64,") == "[user]é"
    for data, cause in ((pdf(""), "no text"), (pdf("a")[:200], "damaged"), (b"\x89PNG", "neither a PDF nor text")):
        with pytest.raises(ValueError, match=cause):
            attached(own_tokenizer, data)
    part = {"type": "file", "file": {"file_url": "file:///a.txt"}}
    with pytest.raises(ValueError, match="allowed-local-media-path"):
        rendered(own_tokenizer, [{"role": "user", "content": [part]}], tiny.TEMPLATE)


@pytest.fixture(scope="module")
def real_templates(tmp_path_factory):
    """The chat templates that TRL and llama.cpp collect, less those that take no ordinary conversation."""
    folder = tmp_path_factory.mktemp("templates")
    found = templates.of_trl(folder) | templates.of_llama_cpp(folder)
    needs_own_inputs = re.compile("-tts|translategemma|firefunction")
    return {name: source for name, source in found.items() if not needs_own_inputs.search(name)}


@pytest.mark.slow
def test_no_real_template_loses_text(own_tokenizer, real_templates):
    conversations = [
        ["system", "developer", "user", "parts"],
        ["assistant", "user", "silence", "system", "user", "critic"],
        ["system", "user", "call", "tool"],
        ["system", "user", "calls and text", "tool", "tool", "user", "assistant", "user", "call", "tool", "developer"],
        ["user", "tool"],
    ]
    assert len(real_templates) > 200
    for name, source in real_templates.items():
        print(name)
        for kinds in conversations:
            for tools in (None, TOOLS):
                assert_nothing_is_lost(own_tokenizer, kinds, source, tools)
