"""LangChain, lm-evaluation-harness and guidance, unmodified, against a server of a real model. See clients.txt."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pydantic
import pytest

from tests.support import serving, tiny
from tests.support.serving import saying

pytestmark = pytest.mark.slow


class Weather(pydantic.BaseModel):
    """Gives the weather in a city."""

    city: Literal["Oslo", "Lima"]
    metric: bool


@pytest.fixture(scope="module")
def server():
    flags = ["--served-model-name=smol", "--max-model-len=1024", "--enable-tokenizer-info-endpoint"]
    with serving.serve(tiny.SMOL, *flags, *serving.PROCESSORS) as running:
        yield running


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_chats_streams_calls_tools_and_parses(server, use_responses_api):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    def model(**options):
        options |= {"temperature": 0, "max_tokens": 60, "stream_usage": True, "use_responses_api": use_responses_api}
        return ChatOpenAI(model="smol", base_url=server.url + "/v1", api_key="none", max_retries=0, **options)

    def joined(chunks):
        first, *others = chunks
        return sum(others, first)

    capital = [("system", "Answer in one sentence."), ("user", "What is the capital of France?")]
    whole, streamed = model().invoke(capital), joined(model().stream(capital))
    assert "Paris" in whole.text
    assert (streamed.text, streamed.usage_metadata) == (whole.text, whole.usage_metadata)

    ask = [HumanMessage("What is the weather in Oslo?")]
    for method in ("json_schema", "function_calling"):
        structured = model().with_structured_output(Weather, method=method)
        assert structured.invoke(ask).city == list(structured.stream(ask))[-1].city == "Oslo"

    call = '<tool_call>{"name": "Weather", "arguments": {"city": "Lima", "metric": true}}</tool_call>'
    scripted = model(extra_body=saying(call * 2, "<|im_end|>")).bind_tools([Weather])
    for called in (scripted.invoke(ask), joined(scripted.stream(ask))):
        assert [each["args"] for each in called.tool_calls] == [{"city": "Lima", "metric": True}] * 2
    called = model().bind_tools([Weather], tool_choice="any", parallel_tool_calls=False).invoke(ask)
    result = ToolMessage("It is 17 degrees.", tool_call_id=called.tool_calls[0]["id"])
    reply = model().bind_tools([Weather], tool_choice="none").invoke([*ask, called, result])
    assert "17" in reply.text


def test_langchain_embeds_text(server):
    from langchain_openai import OpenAIEmbeddings

    texts = ["The keeper climbed", "太阳 and 水"]
    embedder = OpenAIEmbeddings(
        model="smol", base_url=server.url + "/v1", api_key="x", check_embedding_ctx_length=False
    )
    expected = [item["embedding"] for item in server.post("/v1/embeddings", input=texts)["data"]]
    assert embedder.embed_documents(texts) == expected
    assert embedder.embed_query(texts[1]) == expected[1]


def test_the_harness_can_use_the_servers_tokenizer(server):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    backend = LocalCompletionsAPI(model="smol", base_url=server.url + "/v1/completions")
    [(score, _)] = backend.loglikelihood([Instance("loglikelihood", {}, ("The keeper climbed", " the stairs"), 0)])
    model, tokenizer = tiny.real_reference()
    expected = tiny.reference_scores(model, tokenizer.encode("The keeper climbed the stairs"))[-2:]
    assert (backend.tokenizer_backend, score) == ("remote", pytest.approx(sum(expected), abs=1e-3))


def test_the_harness_scores_as_with_its_own_backend(tmp_path):
    script, output = Path(__file__).parents[2] / "benchmarks" / "evaluation.py", tmp_path / "results.json"
    subprocess.run([sys.executable, script, "--questions", "8", "--output", output], check=True)
    served, own = json.loads(output.read_text()).values()
    assert len(served["scores"]) == 3
    assert (served["scores"], served["answers"]) == (own["scores"], own["answers"])
    assert served["choices"] == [[pytest.approx(score, abs=1e-3), is_greedy] for score, is_greedy in own["choices"]]


def test_guidance_constrains_and_captures(server):
    import guidance
    from guidance.models.experimental import VLLMModel

    def answered(grammar):
        model = VLLMModel("smol", base_url=server.url + "/v1", api_key="none", echo=False)
        with guidance.user():
            model += "What is the weather in Oslo?"
        with guidance.assistant():
            return model + grammar

    model = answered(
        "It is " + guidance.select(["cold", "warm"], "feel") + ": " + guidance.gen("degrees", regex=r"\d\d")
    )
    assert model["feel"] in ("cold", "warm")
    assert f"It is {model['feel']}: {int(model['degrees']):02}" in str(model)
    Weather.model_validate_json(answered(guidance.json("found", schema=Weather))["found"])
    assert "." not in answered(guidance.gen("sentence", regex=r"[^.]{1,40}") + ".")["sentence"]
    assert answered("It is " + guidance.gen("rest", regex="[a-z ]+", max_tokens=5))["rest"]
