"""Plans a chat for `LLM.chat`, whose replies are then parsed as the server's are."""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

from spanwise.outputs import RequestOutput
from spanwise.prompts.chat.conversation import Conversation, RenderedChat
from spanwise.replies.constraints import Constraint
from spanwise.replies.message import MessageWriter
from spanwise.replies.parser import ReplyFormat
from spanwise.replies.planner import ChatPlanner
from spanwise.replies.tool_set import read_tools
from spanwise.sampling_params import SamplingParams
from spanwise.utils import checks


class ParsedChat(NamedTuple):
    prompt: RenderedChat
    params: SamplingParams
    form: ReplyFormat

    def add_messages(self, result: RequestOutput) -> None:
        for output in result.outputs:
            output.message = MessageWriter(self.form).whole(output.text)


def parsed_chat(
    planner: ChatPlanner, conversation: Conversation, params: Any, tool_choice: Any, parallel_tool_calls: bool
) -> ParsedChat:
    if not isinstance(params, SamplingParams):
        raise checks.invalid("sampling_params", "a SamplingParams", params)
    shown, tools = read_tools(
        checks.items("tools", conversation.tools or [], "tools"), tool_choice, parallel_tool_calls
    )
    answer = None
    if structure := params.clone().structured_outputs:
        answer = Constraint("structured_outputs", {k: v for k, v in asdict(structure).items() if v is not None})
    plan = planner.plan(replace(conversation, tools=shown or None), tools, answer)
    if params.reasoning_markers is not None:
        plan = plan._replace(form=replace(plan.form, reasoning_markers=params.reasoning_markers))
    fields = plan.sampling_fields(planner.parser.require_tokenizer("messages"))
    fields["keep_special_token_ids"] += params.keep_special_token_ids or []
    fields |= {"structured_outputs": plan.constraint and plan.constraint.options, "guided_decoding": None}
    return ParsedChat(plan.prompt, replace(params, **fields), plan.form)
