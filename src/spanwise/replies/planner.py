"""Works out how a chat's tools, reasoning and structured output combine: its prompt, its grammar and its parsers."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.chat.conversation import Conversation, RenderedChat
from spanwise.prompts.chat.dialect import dialect_of
from spanwise.prompts.parser import PromptParser
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.replies import grammars
from spanwise.replies.constraints import Constraint
from spanwise.replies.formats.json_calls import parse_custom_call, parse_named_call, parse_required_calls
from spanwise.replies.formats.response_template import MALFORMED, ResponseTemplate
from spanwise.replies.parser import ReplyFormat, ReplyParser
from spanwise.replies.reasoning_parser import REASONING_MARKERS, THINK
from spanwise.replies.tool_parsers import TOOL_PARSERS, ParseFunction, ToolParser, detect_tool_parser
from spanwise.replies.tool_set import ToolSet
from spanwise.utils.logs import warn_once

HERMES = TOOL_PARSERS["hermes"]


class ChatPlan(NamedTuple):
    prompt: RenderedChat
    form: ReplyFormat
    constraint: Constraint | None
    marker_text: str = ""
    """Text that holds the special tokens that the reply parser must see, beside those of reasoning."""

    def sampling_fields(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """The `SamplingParams` keywords that the reply parser depends on."""
        markers = self.form.reasoning_markers
        ids = tokenizer.encode(" ".join([self.marker_text, *markers, *markers.values()]), add_special_tokens=False)
        kept = set(ids).intersection(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        return {"reasoning_markers": dict(markers), "keep_special_token_ids": sorted(kept)}


@dataclass(frozen=True)
class ChatPlanner:
    """`tool_call_parser` and `reasoning_parser` name formats that override what the checkpoint declares or shows."""

    parser: PromptParser
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None

    def plan(self, conversation: Conversation, tools: ToolSet, answer: Constraint | None) -> ChatPlan:
        """`answer` is the structured output for the reply's content."""
        conversation.options_length(self._tokenizer)  # refuses long tools before a grammar is made from them
        if tools.choice == "none":
            prompt = self.parser.render(replace(conversation, tools_as_text=False))
            plan = ChatPlan(prompt, ReplyFormat(), answer)
            plan = plan if answer else self._as_declared(plan, conversation)
        elif not tools.is_forced:
            plan = self._optional_calls(conversation, tools, answer)
        elif answer is None:
            plan = self._forced_calls(conversation, tools)
        else:
            message = f"{answer.field} cannot constrain a forced tool call: use the tool's parameters."
            raise InvalidInputError(message, answer.field)
        return plan if self.reasoning_parser == "none" else self._with_reasoning(plan, conversation)

    @property
    def _tokenizer(self) -> Tokenizer:
        return self.parser.require_tokenizer("messages")

    @cached_property
    def _declared(self) -> ResponseTemplate | None:
        try:
            return ResponseTemplate(declared) if (declared := self._tokenizer.response_template) else None
        except (ValueError, *MALFORMED) as error:
            warn_once("The response_template cannot be used (%s), so formats come from the chat template.", repr(error))
            return None

    def _forced_calls(self, conversation: Conversation, tools: ToolSet) -> ChatPlan:
        parse: ParseFunction
        if tools.choice == "named":
            (name,) = tools.schemas
            parse = partial(parse_custom_call if tools.custom else parse_named_call, name)
            constraint = grammars.named_call(tools, name)
        else:
            parse, constraint = parse_required_calls, grammars.required_calls(tools)
        form = ReplyFormat(parse=parse, tools=tools, streams_calls=True)
        return ChatPlan(self.parser.render(conversation), form, constraint)

    def _optional_calls(self, conversation: Conversation, tools: ToolSet, answer: Constraint | None) -> ChatPlan:
        """Uses the model's own format if that can be read and, where needed, enforced. Otherwise asks for Hermes'."""
        own = self._own_parser(conversation)
        if own is None and self._declared and self._declared.has_calls and not (answer or tools.strict):
            form = ReplyFormat(tools=tools, reads_bare_calls=True)
            return self._as_declared(
                ChatPlan(self.parser.render(conversation), form, None, HERMES.example), conversation
            )
        plan = self._calls_read_by(own, conversation, tools, answer) if own else None
        if plan and (self.tool_call_parser or not plan.prompt.has_tools_as_text):
            return plan
        return cast(ChatPlan, self._calls_read_by(HERMES, replace(conversation, tools_as_text=True), tools, answer))

    def _own_parser(self, conversation: Conversation) -> ToolParser | None:
        """The built-in parser of the model's format, if there is one that a `response_template` does not contradict."""
        if self.tool_call_parser:
            return TOOL_PARSERS[self.tool_call_parser]
        detected, declared = detect_tool_parser(conversation.template(self._tokenizer)), self._declared
        return None if detected and declared and declared.has_calls and not _agree(detected, declared) else detected

    def _calls_read_by(
        self, tool_parser: ToolParser, conversation: Conversation, tools: ToolSet, answer: Constraint | None
    ) -> ChatPlan | None:
        """Returns None if the request needs a grammar that this format lacks."""
        constraint, layout = None, tool_parser.layout
        if answer or tools.strict:
            constraint = grammars.optional_calls(tools, layout, answer, self._tokenizer) if layout else None
            if constraint is None:
                return None
        form = ReplyFormat(parse=tool_parser.parse, tools=tools, reads_bare_calls=answer is None)
        return ChatPlan(self.parser.render(conversation), form, constraint, f"{tool_parser.example} {HERMES.example}")

    def _as_declared(self, plan: ChatPlan, conversation: Conversation) -> ChatPlan:
        """Has the reply parsed by the checkpoint's `response_template`, if it has one."""
        if (declared := self._declared) is None or (self.reasoning_parser == "none" and not plan.form.tools.schemas):
            return plan
        in_content = conversation.continue_final_message or declared.opens_content(plan.prompt.ending)
        parse = partial(declared.parse, in_content, self.reasoning_parser != "none")
        return plan._replace(
            form=replace(plan.form, parse=parse), marker_text=f"{declared.marker_text} {plan.marker_text}"
        )

    def _with_reasoning(self, plan: ChatPlan, conversation: Conversation) -> ChatPlan:
        template, prompt, constraint = conversation.template(self._tokenizer), plan.prompt, plan.constraint
        markers = self._reasoning_markers(template)
        opening = _open_marker(markers, conversation, prompt)
        is_settled = constraint is not None and "after" not in constraint.options
        if opening is None and is_settled and self._will_reason(markers, conversation, prompt, template):
            opening = next(iter(markers))  # a grammar starts after the reasoning, so the prompt must open that
            prompt = prompt.followed_by(f"{opening}\n")
        if opening is not None:
            markers = dict.fromkeys((opening, ""), markers[opening])
            if constraint is not None:
                constraint = constraint._replace(options={"after": markers[opening]} | constraint.options)
        elif is_settled or conversation.continue_final_message:
            markers = {}
        return plan._replace(prompt=prompt, form=replace(plan.form, reasoning_markers=markers), constraint=constraint)

    def _reasoning_markers(self, template: str) -> dict[str, str]:
        """Maps each marker that may open reasoning to its closing. The model's own comes first."""
        if self.reasoning_parser:
            return dict([REASONING_MARKERS[self.reasoning_parser]])
        own = [source.reasoning_markers for source in (self._declared, dialect_of(template)) if source]
        known = [pair for pair in REASONING_MARKERS.values() if pair[1] in template]
        known += [
            pair for pair in REASONING_MARKERS.values() if grammars.token_of(pair[1], self._tokenizer) is not None
        ]
        markers: dict[str, str] = {}
        for opening, closing in filter(None, [*own, *known, THINK]):
            markers.setdefault(opening, closing)
        return markers

    def _will_reason(
        self, markers: dict[str, str], conversation: Conversation, prompt: RenderedChat, template: str
    ) -> bool:
        """Whether the model would open reasoning itself."""
        is_closed = prompt.ending.rstrip().endswith(tuple(markers.values()))
        if is_closed or conversation.continue_final_message or conversation.variables.get("enable_thinking") is False:
            return False
        is_on = conversation.variables.get("enable_thinking") or not dialect_of(template).thinks_only_if_asked
        has_switch = "enable_thinking" in template and next(iter(markers)) in template
        return bool(self.reasoning_parser or (has_switch and is_on))


def _open_marker(markers: dict[str, str], conversation: Conversation, prompt: RenderedChat) -> str | None:
    """The marker of the reasoning that the prompt leaves open, if it does."""
    if not conversation.continue_final_message:
        return next(filter(prompt.ending.rstrip().endswith, markers), None)
    said = str(conversation.messages[-1].get("content"))
    return next((opening for opening, closing in markers.items() if opening in said.rpartition(closing)[2]), None)


def _agree(tool_parser: ToolParser, declared: ResponseTemplate) -> bool:
    """Whether a `response_template` declares a built-in parser's format. That one streams more, and has a grammar."""
    form = ReplyFormat(parse=partial(declared.parse, True, False), tools=ToolSet("auto", {"f": {}}))
    deltas = ReplyParser(form).feed(tool_parser.example, is_last=True)
    return not declared.wraps_content and [delta.text for delta in deltas] == ["f", '{"a": "b"}']
