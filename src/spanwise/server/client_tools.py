"""The tools that OpenAI and Anthropic define and a client runs, such as a shell.

A request names only such a tool's type, since those companies' models know it. Other models need its description.
"""

import json
from typing import Any

from spanwise.server.http.json_writer import Json
from spanwise.utils import checks

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
TEXTS, INTEGERS = {"type": "array", "items": TEXT}, {"type": "array", "items": INTEGER}
SETTINGS = ("display_width", "display_height", "display_width_px", "display_height_px", "environment")


def as_function(name: str, definition: Json, tool: Json) -> Json:
    """The chat API's tool for one of the definitions below. The request's `tool` may give settings, such as a size."""
    settings = {key: tool[key] for key in SETTINGS if tool.get(key)}
    description = checks.text("tools", definition.get("description", ""))
    description += f" Settings: {json.dumps(settings)}" if settings else ""
    return {"type": "function", "function": {"name": name, **definition, "description": description}}


def _definition(description: str, required: Json, **optional: Any) -> Json:
    parameters = {"type": "object", "properties": required | optional, "required": list(required)}
    return {"description": description, "parameters": parameters}


def _one_of(names: str) -> Json:
    return {"type": "string", "enum": names.split()}


# OpenAI's.
SHELL = _definition("Runs shell commands in order, and returns their output.", {"commands": TEXTS}, timeout_ms=INTEGER)
LOCAL_SHELL = _definition(
    "Runs a program, given as its name and arguments, and returns its output.",
    {"command": TEXTS},
    working_directory=TEXT,
    timeout_ms=INTEGER,
)
APPLY_PATCH = _definition(
    "Creates, changes or deletes a file. Each hunk of diff starts with a line @@. Its other lines start with "
    "+ (added), - (removed) or a space (context). The diff of a new file has only added lines.",
    {"type": _one_of("create_file update_file delete_file"), "path": TEXT},
    diff=TEXT,
)
COMPUTER_ACTION = _definition(
    "Uses the mouse or the keyboard, and returns a screenshot. x and y are pixels. A drag follows path.",
    {"type": _one_of("screenshot click double_click move drag scroll type keypress wait")},
    **dict.fromkeys(("x", "y", "scroll_x", "scroll_y"), INTEGER),
    button=_one_of("left right wheel back forward"),
    text=TEXT,
    keys=TEXTS,
    path={"type": "array", "items": {"type": "object", "properties": {"x": INTEGER, "y": INTEGER}}},
)

# Anthropic's.
BASH = _definition("Runs a command in a lasting bash session.", {}, command=TEXT, restart={"type": "boolean"})
_EDITS = (
    "view shows a file (the lines in view_range) or a folder, create writes file_text, str_replace turns the one "
    "old_str into new_str, and insert puts insert_text after line insert_line."
)
_EDIT_PARAMETERS = dict.fromkeys(("file_text", "old_str", "new_str", "insert_text"), TEXT)
TEXT_EDITOR = _definition(
    f"Reads and edits files: {_EDITS}",
    {"command": _one_of("view create str_replace insert"), "path": TEXT},
    **_EDIT_PARAMETERS,
    view_range=INTEGERS,
    insert_line=INTEGER,
)
MEMORY = _definition(
    f"Keeps notes between conversations, in files under /memories: {_EDITS} rename moves old_path to new_path.",
    {"command": _one_of("view create str_replace insert delete rename")},
    **_EDIT_PARAMETERS | dict.fromkeys(("path", "old_path", "new_path"), TEXT),
    view_range=INTEGERS,
    insert_line=INTEGER,
)
COMPUTER = _definition(
    "Uses the screen, the mouse or the keyboard. A coordinate is [x, y] in pixels. type and key take text.",
    {
        "action": _one_of(
            "screenshot left_click right_click double_click mouse_move left_click_drag scroll type key wait"
        )
    },
    **dict.fromkeys(("coordinate", "start_coordinate"), INTEGERS),
    text=TEXT,
    scroll_direction=_one_of("up down left right"),
    scroll_amount=INTEGER,
    duration={"type": "number"},
)
