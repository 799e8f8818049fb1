"""Runs `LLM.chat` with its replies parsed as the server's are."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from spanwise.outputs import RequestOutput
from spanwise.prompts.batches import naming_item
from spanwise.prompts.chat.conversation import Conversation
from spanwise.prompts.parser import PromptParser
from spanwise.replies.constraints import Constraint
from spanwise.replies.message import MessageWriter
from spanwise.replies.planner import ChatPlan, ChatPlanner
from spanwise.replies.tool_set import read_tools
from spanwise.sampling_params import SamplingParams
from spanwise.utils import checks


def parsed_chats(
    parser: PromptParser,
    conversations: list[Conversation],
    params: list[Any],
    tool_choice: Any,
    parallel_tool_calls: bool,
    generate: Callable[[list[Any], list[SamplingParams]], list[RequestOutput]],
) -> list[RequestOutput]:
    """Plans each conversation, runs them all with `generate`, and gives each output its `message`."""
    planner, plans, planned_params = ChatPlanner(parser), list[ChatPlan](), list[SamplingParams]()
    for index, (conversation, own) in enumerate(zip(conversations, params, strict=True)):
        with naming_item(f"Prompt {index}", len(conversations)):
            plans.append(_plan(planner, conversation, own, tool_choice, parallel_tool_calls))
            planned_params.append(_params_for(plans[-1], own, parser))
    results = generate([plan.prompt for plan in plans], planned_params)
    for plan, result in zip(plans, results, strict=True):
        for output in result.outputs:
            output.message = MessageWriter(plan.form).whole(output.text)
    return results


def _plan(planner: ChatPlanner, conversation: Conversation, params: Any, tool_choice: Any, parallel: bool) -> ChatPlan:
    if not isinstance(params, SamplingParams):
        raise checks.invalid("sampling_params", "a SamplingParams", params)
    shown, tools = read_tools(checks.items("tools", conversation.tools or [], "tools"), tool_choice, parallel)
    answer = None
    if structure := params.clone().structured_outputs:
        answer = Constraint("structured_outputs", {k: v for k, v in asdict(structure).items() if v is not None})
    plan = planner.plan(replace(conversation, tools=shown or None), tools, answer, params.thinking_token_budget)
    if params.reasoning_markers is None:
        return plan
    return plan._replace(form=replace(plan.form, reasoning_markers=params.reasoning_markers), engine_markers=None)


def _params_for(plan: ChatPlan, params: SamplingParams, parser: PromptParser) -> SamplingParams:
    fields = plan.sampling_fields(parser.require_tokenizer("messages"))
    fields["keep_special_token_ids"] += params.keep_special_token_ids or []
    fields |= {"structured_outputs": plan.constraint and plan.constraint.options, "guided_decoding": None}
    return replace(params, **fields)
