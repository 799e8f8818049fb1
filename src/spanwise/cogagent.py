"""For GUI agents: writes CogAgent's prompt, reads its reply as typed actions, and maps them to a screen."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from PIL import Image, ImageDraw

from spanwise.core.errors import InvalidInputError
from spanwise.structured_outputs import StructuredOutputsParams
from spanwise.utils import checks

__all__ = [
    "FORMATS",
    "PLATFORMS",
    "STOP_TOKEN_IDS",
    "Action",
    "Box",
    "Reply",
    "draw",
    "grammar",
    "parse_action",
    "parse_reply",
    "write_prompt",
]

STOP_TOKEN_IDS = [151329, 151336, 151338]
PLATFORMS = ("WIN", "Mac", "Mobile")
FORMATS = (
    *("Action-Operation", "Action-Operation-Sensitive"),
    *("Status-Action-Operation", "Status-Action-Operation-Sensitive", "Status-Plan-Action-Operation"),
)

_REQUIRED = {
    **dict.fromkeys(("CLICK", "DOUBLE_CLICK", "RIGHT_CLICK", "HOVER"), ("box",)),
    **dict.fromkeys(("SCROLL_UP", "SCROLL_DOWN", "SCROLL_LEFT", "SCROLL_RIGHT"), ("box", "step_count")),
    **dict.fromkeys(("KEY_PRESS", "KEY_DOWN", "KEY_UP"), ("key",)),
    "TYPE": ("box", "text"),
    "GESTURE": ("actions",),
    "LAUNCH": (),
    "END": (),
    "QUOTE_TEXT": ("box", "output"),
    "QUOTE_CLIPBOARD": ("output",),
    "LLM": ("prompt", "output"),
}
_OPTIONAL = {
    "LAUNCH": ("url",),
    "QUOTE_TEXT": ("auto_scroll", "result"),
    "QUOTE_CLIPBOARD": ("result",),
    "LLM": ("result",),
}
_TEXTS = ("text", "key", "app", "url", "prompt", "output", "result", "element_type", "element_info")
_TYPES = {"step_count": int, "auto_scroll": bool, "box": list, "actions": list, **dict.fromkeys(_TEXTS, str)}

# The model does not always escape a quote, so a string ends only at a quote that can end an argument.
_STRING = re.compile(r"""(['"])((?:\\.|[^\\])*?)\1(?=\s*(?:,\s*\w+\s*=|,?\s*\)\s*(?:$|\]|,\s*[A-Z_]+\()))""", re.DOTALL)
_MAX_CHARACTERS, _MAX_DEPTH = 20_000, 4

# The terminals of `grammar`. Their bounds keep an operation under _MAX_CHARACTERS, and strings hold no unescaped quote.
_TERMINALS = r"""
TEXT: /'([^'\\\n]|\\[^\n]){0,1000}'/
KEY: /'([^'\\\n]|\\[^\n]){1,30}'/
BOX: "[[" CORNER "," CORNER "," CORNER "," CORNER "]]"
CORNER: /[0-9]{1,3}/
COUNT: /[0-9]{1,3}/
FLAG: "True" | "False"
KEYS: "[" STROKE (", " STROKE){0,19} "]"
STROKE: ("KEY_PRESS" | "KEY_DOWN" | "KEY_UP") "(key=" KEY ")"
LINE: /[^\n]+/ & ~/.*Grounded Operation:.*/
"""
_TERMINAL_OF = {"box": "BOX", "step_count": "COUNT", "auto_scroll": "FLAG", "actions": "KEYS", "key": "KEY"}


@dataclass(frozen=True)
class Box:
    """A rectangle, in thousandths of the screenshot's width and height, from its top left."""

    left: int
    top: int
    right: int
    bottom: int

    def scaled(self, size: tuple[float, float], scale: float = 1) -> tuple[float, float, float, float]:
        """The corners in pixels of a screenshot of this size, or in points if `scale` is the pixels per point."""
        across, down = (side / 1000 / checks.number("scale", scale, 0, 100, above_low=True) for side in size)
        return self.left * across, self.top * down, self.right * across, self.bottom * down

    def centre(self, size: tuple[float, float], scale: float = 1) -> tuple[float, float]:
        """The box's centre, which is where to click, in the units of `scaled`."""
        left, top, right, bottom = self.scaled(size, scale)
        return (left + right) / 2, (top + bottom) / 2


@dataclass(frozen=True)
class Action:
    """An operation such as CLICK or TYPE. The arguments that it lacks are None."""

    name: str
    box: Box | None = None
    text: str | None = None
    key: str | None = None
    step_count: int | None = None
    actions: tuple["Action", ...] = ()
    app: str | None = None
    url: str | None = None
    prompt: str | None = None
    output: str | None = None
    result: str | None = None
    auto_scroll: bool | None = None
    element_type: str | None = None
    element_info: str | None = None
    source: str = field(default="", compare=False, repr=False)
    """The operation's text, as the model wrote it."""


@dataclass(frozen=True)
class Reply:
    """A parsed reply. The sections that its format lacks are None."""

    operation: Action
    action: str = ""
    """The model's description of the step, in words."""
    status: str | None = None
    plan: str | None = None
    sensitive: bool | None = None


def write_prompt(
    task: str, history: Iterable[Reply | tuple[str, str]] = (), platform: str = "Mac", format: str = FORMATS[1]
) -> str:
    """The prompt for a task's next step. `history` holds earlier replies, or (operation, description) pairs."""
    pairs = ((step.operation.source, step.action) if isinstance(step, Reply) else step for step in history)
    steps = "".join(f"\n{index}. {operation}\t{sentence}" for index, (operation, sentence) in enumerate(pairs))
    platform, format = checks.choice("platform", platform, PLATFORMS), checks.choice("format", format, FORMATS)
    return f"Task: {task}\nHistory steps: {steps}\n(Platform: {platform})\n(Answer in {format} format.)"


def grammar(format: str = FORMATS[1]) -> StructuredOutputsParams:
    """A value for `structured_outputs` that admits only replies in this format that `parse_reply` accepts."""
    sections = checks.choice("format", format, FORMATS).split("-")
    lines = [f'"{name}: " LINE "\\n"' for name in sections[: sections.index("Operation")]]
    if "Plan" in sections:  # a plan may run over several lines
        lines[sections.index("Plan")] += ' ((LINE & ~/\\s*(Status|Plan|Action):.*/) "\\n")*'
    flag = '"\\n<<" ("敏感" | "一般") "操作>>"' if "Sensitive" in sections else ""
    reply = f'start: REPLY\nREPLY: {" ".join(lines)} "Grounded Operation: " OPERATION {flag}'
    return StructuredOutputsParams(grammar=f"{reply}\nOPERATION: {' | '.join(map(_call_rule, _REQUIRED))}{_TERMINALS}")


def _call_rule(name: str) -> str:
    """The grammar of one operation's call. `element_type` and `element_info` may follow the box or come last."""

    def argument(key: str) -> str:
        return f'"{key}=" {_TERMINAL_OF.get(key, "TEXT")}'

    def optional(*keys: str) -> str:
        return "".join(f' (", " {argument(key)})?' for key in keys)

    if not (keys := ("app",) if name == "LAUNCH" else _REQUIRED[name]):
        return f'"{name}()"'
    rest = "".join(f' ", " {argument(key)}' for key in keys[1:]) + optional(*_OPTIONAL.get(name, ()))
    if "box" in keys:
        element = optional("element_type", "element_info")
        rest = f" ({element}{rest} |{rest}{element})"
    return f'"{name}(" {argument(keys[0])}{rest} ")"'


def parse_reply(text: str) -> Reply:
    """Parses a reply without running any of it. Raises `ValueError` unless it holds one well-formed operation."""
    before, found, rest = text.partition("Grounded Operation:")
    if not found:
        raise InvalidInputError('The reply has no "Grounded Operation:" line.', "reply")
    rest, flag = rest.strip(), re.search(r"<<(敏感|一般)操作>>$", rest.strip())
    _, *pieces = re.split(r"^\s*(Status|Plan|Action):", before, flags=re.MULTILINE)
    sections = {name.lower(): content.strip() for name, content in zip(pieces[::2], pieces[1::2], strict=True)}
    operation = parse_action(rest[: flag.start()] if flag else rest)
    return Reply(operation, **sections, sensitive=flag[1] == "敏感" if flag else None)


def parse_action(text: str) -> Action:
    """Parses one operation, such as `CLICK(box=[[086,120,300,150]])`."""
    parser = _ActionParser(text.strip())
    action = parser.call(0) if len(text) <= _MAX_CHARACTERS else parser.fail("a shorter operation")
    parser.expect(r"$", "the end")
    return action


def draw(screenshot: Image.Image, actions: Action | Iterable[Action], colour: str = "red") -> Image.Image:
    """A copy of the screenshot, with each action's box and name on it."""
    picture = screenshot.convert("RGB")
    pen, stroke = ImageDraw.Draw(picture), max(2, min(picture.size) // 250)
    for action in [actions] if isinstance(actions, Action) else actions:
        if action.box is not None:
            corners = action.box.scaled(picture.size)
            pen.rectangle(corners, outline=colour, width=stroke)
            pen.text((corners[0], max(0, corners[1] - 7 * stroke)), action.name, fill=colour, font_size=6 * stroke)
    return picture


class _ActionParser:
    """A recursive-descent parser of one operation."""

    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0

    def fail(self, expected: str) -> Any:
        raise InvalidInputError(
            f"The operation is malformed at character {self._position}: expected {expected}.", "reply"
        )

    def take(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        """Skips whitespace, then consumes `pattern` if it comes next."""
        self._position = len(self._text) - len(self._text[self._position :].lstrip())
        if match := re.compile(pattern).match(self._text, self._position):
            self._position = match.end()
        return match

    def expect(self, pattern: str, expected: str) -> Any:
        return self.take(pattern) or self.fail(expected)

    def call(self, depth: int) -> Action:
        start, arguments = self._position, dict[str, Any]()
        name = checks.choice("The operation", self.expect(r"([A-Z_]+)\(", "an operation")[1], _REQUIRED)
        while not self.take(r"\)"):
            key = checks.choice("An argument's name", self.expect(r"(\w+)\s*=", "an argument")[1], _TYPES)
            if key in arguments or type(value := self._value(depth + 1)) is not _TYPES[key]:
                self.fail(f"{key} once, as a {_TYPES[key].__name__}")
            arguments[key] = None if key in ("app", "url") and value == "None" else value
            self.expect(r",|(?=\))", '"," or ")"')
        if missing := [key for key in _REQUIRED[name] if key not in arguments]:
            self.fail(f"{missing[0]} in {name}")
        if "box" in arguments:
            arguments["box"] = self._box(arguments["box"])
        arguments["actions"] = tuple(arguments.get("actions", ()))
        if not all(isinstance(part, Action) and part.key is not None for part in arguments["actions"]):
            self.fail("key operations in actions")
        return Action(name, **arguments, source=self._text[start : self._position].strip())

    def _value(self, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            self.fail("less nesting")
        if match := self.take(_STRING):
            return re.sub(
                r"""\\([\\'"nt])""", lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], escape[1]), match[2]
            )
        if match := self.take(r"[0-9]{1,9}|True|False"):
            return int(match[0]) if match[0].isdigit() else match[0] == "True"
        if not self.take(r"\["):
            return self.call(depth)
        items = []
        while not self.take(r"\]"):
            items.append(self._value(depth + 1))
            self.expect(r",|(?=\])", '"," or "]"')
        return items

    def _box(self, value: list[Any]) -> Box:
        corners = value[0] if len(value) == 1 and isinstance(value[0], list) else []
        if len(corners) != 4 or not all(type(corner) is int and corner <= 1000 for corner in corners):
            self.fail("box=[[x1,y1,x2,y2]], in thousandths")
        (left, right), (top, bottom) = sorted(corners[::2]), sorted(corners[1::2])
        return Box(left, top, right, bottom)
