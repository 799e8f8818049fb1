"""Generated input for the server's routes and for the parsers that Spanwise has of its own."""

import base64
import contextlib
from collections import Counter

import pytest
import requests
import safetensors.torch
import schemathesis
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from spanwise import InvalidInputError
from spanwise.cogagent import Action, Box, parse_action, parse_reply
from spanwise.prompts.media.wire import decode_tensor, split_tensors
from tests.prompts.test_wire import VALUES, encoded, npy
from tests.support import serving
from tests.support.serving import wire

FILES = [base64.b64decode(wire(VALUES)), npy(VALUES.numpy()), safetensors.torch.save({"rows": VALUES})]
NESTED = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.just("AAAA"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("a"), inner),
    max_leaves=6,
)


HELLO = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
GOOD_BODIES = {
    **{path: {"prompt": "a"} for path in ("/v1/completions", "/generate", "/tokenize")},
    **dict.fromkeys(["/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"], HELLO),
    **{path: {"input": "a"} for path in ("/v1/embeddings", "/pooling", "/v1/responses")},
    "/invocations": {"prompt": "a"},
    "/v1/chat/completions/batch": HELLO | {"messages": [HELLO["messages"]] * 2},
    "/generative_scoring": {"query": "a", "items": ["b"], "label_token_ids": [5]},
    "/v2/embed": {"texts": ["a"]},
    "/score": {"text_1": "a", "text_2": "b"},
    "/rerank": {"query": "a", "documents": ["b"]},
}


@pytest.mark.parametrize("examples", [3, pytest.param(150, marks=pytest.mark.slow)])
def test_no_request_made_from_the_openapi_description_gets_a_5xx(folder, examples):
    """A generated body is nearly always refused at its first field, so each field is also tried in a good body."""
    statuses = Counter()

    def send(case):
        response = case.call(session=session)
        statuses[response.status_code] += 1
        case.validate_response(response, checks=[schemathesis.checks.not_a_server_error])
        assert b'"code":500' not in response.content  # a stream's status is sent before it can fail

    @settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.data())
    def fuzz(cases, data):
        send(case := data.draw(cases))
        if case.path in GOOD_BODIES and isinstance(fields := case.body, dict):
            for name, value in fields.items():
                case.body = GOOD_BODIES[case.path] | {name: value}
                send(case)

    with serving.serve(folder, "--max-model-len=64") as server, requests.Session() as session:
        modes = list(schemathesis.GenerationMode)[: 1 if examples < 100 else 2]
        for found in schemathesis.openapi.from_url(server.url + "/openapi.json").get_all_operations():
            for mode in modes if found.ok().body else modes[:1]:  # with no body, no request is invalid
                fuzz(found.ok().as_strategy(generation_mode=mode))
        assert min(statuses[200], statuses[400]) > 5 * examples, statuses
        assert "Traceback" not in server.log.read_text()
        server.wait_until_idle()


@given(st.sampled_from(FILES), st.integers(0, 2000), st.integers(0, 4), st.binary(max_size=4))
def test_a_damaged_file_gives_a_tensor_within_its_bytes_or_a_refusal(data, at, dropped, added):
    at %= len(data)
    with contextlib.suppress(InvalidInputError):
        assert decode_tensor("field", encoded(data[:at] + added + data[at + dropped :])).nbytes <= len(data)


@given(NESTED)
def test_any_json_gives_its_own_numbers_or_a_refusal(value):
    for item in split_tensors(value):
        with contextlib.suppress(InvalidInputError):
            tensor = torch.from_numpy(decode_tensor("field", item))
            torch.testing.assert_close(tensor, torch.tensor(item, dtype=torch.float64), rtol=0, atol=0, equal_nan=True)


@given(st.text("ab \n\\'\"(),=[]é", max_size=12), st.lists(st.integers(0, 1000), min_size=4, max_size=4))
def test_an_operation_is_read_as_it_was_written(text, corners):
    quoted = text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n")
    (left, right), (top, bottom) = sorted(corners[::2]), sorted(corners[1::2])
    expected = Action("TYPE", box=Box(left, top, right, bottom), text=text)
    assert parse_action(f"TYPE(text='{quoted}', box=[{corners}])") == expected


PIECES = [
    "CLICK(",
    "GESTURE(",
    "KEY_PRESS(",
    "END(",
    "box=",
    "actions=",
    "key=",
    "[[1,2,3,4]]",
    "'a'",
    "True",
    "9" * 12,
]
PIECES += [*"()[],'\"\\ \n²", "Action:", "Plan:", "Grounded Operation:", "<<敏感操作>>"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.sampled_from(["", "Action: a\n"]))
def test_any_reply_gives_an_operation_that_reads_back_or_a_refusal(text, opening):
    try:
        operation = parse_reply(f"{opening}Grounded Operation: {text}").operation
    except InvalidInputError:
        return
    assert parse_action(operation.source) == operation
