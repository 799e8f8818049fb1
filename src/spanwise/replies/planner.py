"""Works out how a chat's tools, reasoning and structured output combine: its prompt, its grammar and its parsers."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.chat.call_turns import HARMONY, call_layout
from spanwise.prompts.chat.conversation import Conversation, RenderedChat
from spanwise.prompts.chat.dialect import dialect_of
from spanwise.prompts.parser import PromptParser
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.replies.constraints import Constraint
from spanwise.replies.formats import gemma_replies, harmony
from spanwise.replies.formats.json_calls import parse_custom_call, parse_named_call, parse_required_calls
from spanwise.replies.formats.response_template import MALFORMED, ResponseTemplate
from spanwise.replies.grammars import calls as grammars
from spanwise.replies.grammars.harmony import harmony_grammar
from spanwise.replies.grammars.parts import token_of
from spanwise.replies.parser import ReplyFormat, ReplyParser
from spanwise.replies.reasoning_parser import REASONING_MARKERS, THINK, THOUGHT_CHANNEL
from spanwise.replies.tool_parsers import TOOL_PARSERS, JsonLayout, ParseFunction, ToolParser, detect_tool_parser
from spanwise.replies.tool_set import ToolSet
from spanwise.utils.logs import warn_once

HERMES = TOOL_PARSERS["hermes"]


class ChatPlan(NamedTuple):
    """What a chat request comes to: its prompt, the way to parse its reply, and any grammar for that."""

    prompt: RenderedChat
    form: ReplyFormat
    constraint: Constraint | None
    marker_text: str = ""
    """Text that holds the special tokens that the reply parser must see, beside those of reasoning."""
    engine_markers: dict[str, str] | None = None
    """The `reasoning_markers` for stop strings and the thinking budget, where they are not the reply parser's."""

    def sampling_fields(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """The `SamplingParams` keywords that the reply parser depends on."""
        markers = self.engine_markers or self.form.reasoning_markers
        ids = tokenizer.encode(" ".join([self.marker_text, *markers, *markers.values()]), add_special_tokens=False)
        kept = set(ids).intersection(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        return {"reasoning_markers": dict(markers), "keep_special_token_ids": sorted(kept)}


@dataclass(frozen=True)
class ChatPlanner:
    """Plans chats. `tool_call_parser` and `reasoning_parser` override the formats that the checkpoint shows."""

    parser: PromptParser
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None

    def plan(
        self, conversation: Conversation, tools: ToolSet, answer: Constraint | None, budget: int | None = None
    ) -> ChatPlan:
        """`answer` is the structured output for the reply's content, and `budget` is `thinking_token_budget`."""
        conversation.options_length(self._tokenizer)  # refuses long tools before a grammar is made from them
        if tools.is_forced and answer is not None:
            message = f"{answer.field} cannot constrain a forced tool call: use the tool's parameters."
            raise InvalidInputError(message, answer.field)
        if self._speaks_harmony(conversation):
            return self._in_harmony(conversation, tools, answer, has_budget=budget not in (None, -1))
        if tools.choice == "none":
            prompt = self.parser.render(replace(conversation, tools_as_text=False))
            plan = ChatPlan(prompt, ReplyFormat(), answer)
            plan = plan if answer else self._as_declared(plan, conversation)
        elif tools.is_forced:
            plan = self._forced_in_own_format(conversation, tools) or self._forced_as_json(conversation, tools)
        else:
            plan = self._optional_calls(conversation, tools, answer)
        return plan if self.reasoning_parser == "none" else self._with_reasoning(plan, conversation)

    @property
    def _tokenizer(self) -> Tokenizer:
        return self.parser.require_tokenizer("messages")

    @cached_property
    def _declared(self) -> ResponseTemplate | None:
        """The checkpoint's `response_template`, if it has one that can be followed."""
        try:
            return ResponseTemplate(declared) if (declared := self._tokenizer.response_template) else None
        except (ValueError, *MALFORMED) as error:
            warn_once("The response_template cannot be used (%s), so formats come from the chat template.", repr(error))
            return None

    def _speaks_harmony(self, conversation: Conversation) -> bool:
        if named := {self.tool_call_parser, self.reasoning_parser} - {None, "none"}:
            return bool(named & harmony.PARSER_NAMES)
        return call_layout(conversation.template(self._tokenizer)) is HARMONY

    def _in_harmony(
        self, conversation: Conversation, tools: ToolSet, answer: Constraint | None, has_budget: bool
    ) -> ChatPlan:
        """Plans a chat in Harmony, where one parser and one grammar cover reasoning, content and calls alike."""
        variables, continues = conversation.variables, conversation.continue_final_message
        thinks = variables.get("enable_thinking") is not False
        if variables.get("reasoning_effort") == "none":  # the model knows no such effort
            conversation = replace(conversation, variables={**variables, "reasoning_effort": "low"})
        if continues and tools.is_forced:
            return self._forced_as_json(conversation, tools)
        limits_calls = tools.is_forced or tools.strict or (conversation.tools and not tools.schemas)
        limits_reasoning = has_budget or not thinks
        starts_midway = continues or (answer and answer.options.get("after"))  # where the grammar has no header to hold
        constraint = answer
        if (answer or limits_calls or limits_reasoning) and not starts_midway:
            constraint = harmony_grammar(tools, answer, thinks, self._tokenizer)
        parse = partial(harmony.parse_reply, self.reasoning_parser != "none")
        form = ReplyFormat(parse=parse, tools=tools, streams_calls=tools.is_forced)
        prompt = self.parser.render(conversation if tools.schemas else replace(conversation, tools_as_text=False))
        markers = {} if continues else harmony.engine_markers(has_budget)
        return ChatPlan(prompt, form, constraint, f"{harmony.MARKER_TEXT} {HERMES.example}", markers)

    def _forced_in_own_format(self, conversation: Conversation, tools: ToolSet) -> ChatPlan | None:
        """Forces calls in a model's format that is not JSON. Returns None if it has none that can express them."""
        own, is_free_text = self._own_parser(conversation), tools.choice == "named" and tools.custom
        if own is None or own.layout is None or isinstance(own.layout, JsonLayout) or is_free_text:
            return None
        constraint = grammars.forced_calls(tools, own.layout, self._tokenizer)
        if constraint is None or (prompt := self.parser.render(conversation)).has_tools_as_text:
            return None
        return ChatPlan(prompt, ReplyFormat(parse=own.parse, tools=tools, streams_calls=True), constraint, own.example)

    def _forced_as_json(self, conversation: Conversation, tools: ToolSet) -> ChatPlan:
        """Forces calls as plain JSON: a named tool's arguments alone, or an array of calls."""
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
        """Plans optional calls in one parser's format. Returns None if they need a grammar that it lacks."""
        constraint, layout = None, tool_parser.layout
        if answer or tools.strict:
            constraint = grammars.optional_calls(tools, layout, answer, self._tokenizer) if layout else None
            if constraint is None:
                return None
        form = ReplyFormat(
            parse=tool_parser.parse, tools=tools, call_readers=tool_parser.readers, reads_bare_calls=answer is None
        )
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
        """Adds the reasoning markers to a plan, and has its grammar start after the reasoning."""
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
        form = replace(plan.form, reasoning_markers=markers)
        return plan._replace(prompt=prompt, form=form if constraint else _unconstrained(form), constraint=constraint)

    def _reasoning_markers(self, template: str) -> dict[str, str]:
        """Maps each marker that may open reasoning to its closing. The model's own comes first."""
        if self.reasoning_parser:
            return dict([REASONING_MARKERS[self.reasoning_parser]])
        own = [source.reasoning_markers for source in (self._declared, dialect_of(template)) if source]
        known = [pair for pair in REASONING_MARKERS.values() if pair[1] in template]
        known += [pair for pair in REASONING_MARKERS.values() if token_of(pair[1], self._tokenizer) is not None]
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


def _unconstrained(form: ReplyFormat) -> ReplyFormat:
    """Adapts a format to a reply with no grammar, in which Gemma's thought markers turn up anywhere.

    A `response_template` still reads its own calls.
    """
    if THOUGHT_CHANNEL[0] in form.reasoning_markers and (form.call_readers or not form.tools.schemas):
        return replace(form, parse=partial(gemma_replies.parse_reply, form.call_readers))
    return form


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
