import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from spanwise import SamplingParams
from spanwise.cogagent import FORMATS, Action, Box, draw, grammar, parse_action, parse_reply, write_prompt
from tests.support import tiny

CLICK = "CLICK(box=[[086,100,300,200]], element_type='可点击文本', element_info='全部标为已读')"
BOX = Box(86, 100, 300, 200)


def test_a_reply_becomes_the_next_prompts_history():
    reply = parse_reply(
        f"Status: None\nPlan: 1. Open it.\n2. Mark it.\nAction: Click it.\nGrounded Operation: {CLICK}\n<<敏感操作>>"
    )
    assert reply.operation == Action("CLICK", BOX, element_type="可点击文本", element_info="全部标为已读")
    assert (reply.status, reply.plan, reply.action, reply.sensitive) == (
        "None",
        "1. Open it.\n2. Mark it.",
        "Click it.",
        True,
    )
    assert write_prompt("Read", [reply, ("END()", "Done.")], "WIN", "Action-Operation") == (
        f"Task: Read\nHistory steps: \n0. {CLICK}\tClick it.\n1. END()\tDone."
        "\n(Platform: WIN)\n(Answer in Action-Operation format.)"
    )
    assert (
        write_prompt("Read")
        == "Task: Read\nHistory steps: \n(Platform: Mac)\n(Answer in Action-Operation-Sensitive format.)"
    )
    assert parse_reply("Grounded Operation: END()").sensitive is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            r"TYPE(box=[[086,100,300,200]], text='it's C:\Users (a, b)\n')",
            Action("TYPE", BOX, text="it's C:\\Users (a, b)\n"),
        ),
        ("SCROLL_DOWN(box=[[300, 200, 086, 100]], step_count=05)", Action("SCROLL_DOWN", BOX, step_count=5)),
        ("LAUNCH(app='None', url=\"example.org\")", Action("LAUNCH", url="example.org")),
        (
            "QUOTE_TEXT(box=[[86,100,300,200]], output='', auto_scroll=True)",
            Action("QUOTE_TEXT", BOX, output="", auto_scroll=True),
        ),
        (
            "GESTURE(actions=[KEY_DOWN(key='Ctrl'), KEY_PRESS(key='A')])",
            Action("GESTURE", actions=(Action("KEY_DOWN", key="Ctrl"), Action("KEY_PRESS", key="A"))),
        ),
    ],
)
def test_operations(text, expected):
    assert parse_action(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "print(1)",
        "DANCE()",
        "CLICK()",
        "CLICK(box=[[1,2,3]])",
        "CLICK(box='a')",
        "END() END()",
        "END(name='a')",
        CLICK[:-9],
        "END(actions=" + "[" * 5000,
    ],
    ids=lambda text: text[:20],
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match=r"operation|argument"):
        parse_action(text)


@settings(max_examples=300)
@given(st.integers(0, len(CLICK)), st.integers(0, 3), st.text("()[],='\\9A ", max_size=3))
def test_a_damaged_operation_parses_or_is_refused(at, dropped, added):
    with contextlib.suppress(ValueError):
        assert parse_action(CLICK[:at] + added + CLICK[at + dropped :]).box.right <= 1000


def test_boxes_map_to_pixels_and_points_and_are_drawn():
    assert BOX.scaled((2000, 1000)) == (172, 100, 600, 200)
    assert BOX.centre((2000, 1000), scale=2) == (193, 75)
    screenshot = Image.new("RGB", (2000, 1000), "white")
    drawn = draw(screenshot, [parse_action(CLICK), Action("END")])
    assert [drawn.getpixel(point) for point in ((172, 150), (600, 200), (386, 150))] == [(255, 0, 0)] * 2 + [(255,) * 3]
    assert screenshot.getpixel((172, 150)) == (255,) * 3


def test_whatever_the_grammar_admits_parses(llm):
    # The bias keeps lines and strings short, and fills them with what might mislead the parser.
    tokenizer = llm.get_tokenizer()
    weights = {"\n": 4.5, "'": 5, "\\": 4, **dict.fromkeys('),="]', 3.5)}
    bias = {tokenizer.encode(text, add_special_tokens=False)[0]: weight for text, weight in weights.items()}
    names, heading = set(), tokenizer.encode("\nAction: ", add_special_tokens=False)

    def leave_the_plan(output_ids, logits):
        for length in range(1, len(heading)):
            if output_ids[-length:] == heading[:length]:
                logits[heading[length]] += 12 if length == 1 else 100
        return logits

    for seed, format in enumerate(FORMATS):
        params = SamplingParams(
            n=12, seed=100 * seed, temperature=2, max_tokens=600, structured_outputs=grammar(format)
        )
        params.logit_bias = {token: 2 * weight for token, weight in bias.items()}
        params.logits_processors = [leave_the_plan]
        for output in tiny.run(llm, "Task", params).outputs:
            assert output.finish_reason == "stop"
            reply = parse_reply(output.text)
            parts = (reply.status, "Status"), (reply.plan, "Plan"), (reply.sensitive, "Sensitive")
            assert all((part is not None) == (name in format) for part, name in parts)
            names.add(reply.operation.name)
    assert len(names) >= 12


@pytest.mark.parametrize(
    ("operation", "admitted"),
    [
        (CLICK, True),
        ("TYPE(box=[[086,100,300,200]], text='it\\'s', element_type='box', element_info='name')", True),
        ("SCROLL_DOWN(box=[[000,086,999,932]], element_type='page', step_count=5)", True),
        ("GESTURE(actions=[KEY_DOWN(key='Ctrl'), KEY_PRESS(key='A')])", True),
        ("LAUNCH(app='None', url='example.org')", True),
        ("CLICK(box=[[1,2,3,1001]])", False),
        ("TYPE(box=[[1,2,3,4]], element_type='a', text='b', element_type='c')", False),
        ("END()\nGrounded Operation: END()", False),
    ],
)
def test_the_grammar_admits_what_the_model_writes(llm, operation, admitted):
    text = f"Status: None\nPlan: 1. Open it.\n2. Mark it.\nAction: Click it.\nGrounded Operation: {operation}"
    ids = llm.get_tokenizer().encode(text, add_special_tokens=False)
    params = tiny.greedy(len(ids), structured_outputs=grammar(FORMATS[-1]), logits_processors=[tiny.script(ids)])
    output = tiny.run(llm, "Task", params).outputs[0]
    assert ((output.text, output.finish_reason) == (text, "stop")) == admitted
