"""Agent and retrieval libraries, with their default settings, against servers of real models. See clients.txt."""

import asyncio
from typing import Literal

import pydantic
import pytest

from tests.support import serving, tiny
from tests.support.serving import saying

pytestmark = pytest.mark.slow

QUESTION, ASK = "What is the capital of France?", "What is the weather in Oslo?"
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


class City(pydantic.BaseModel):
    name: Literal["Oslo", "Lima"]
    population: int = pydantic.Field(ge=0, le=10**7)  # or a small model may write digits without end


def weather(city: str) -> str:
    """Gives the weather in a city."""
    return f"It is 17 degrees in {city}."


@pytest.fixture(scope="module")
def server():
    flags = ["--served-model-name=smol", "--max-model-len=2048", "--generation-config=vllm"]
    flags += ["--override-generation-config", '{"temperature": 0, "max_new_tokens": 100}']
    with serving.serve(tiny.SMOL, *flags, *serving.PROCESSORS) as running, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", running.url + "/v1")
        patch.setenv("OPENAI_API_KEY", "none")
        patch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        patch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        yield running


def test_the_agents_sdk_answers_parses_and_streams_a_call(server):
    import agents

    async def run():
        plain = await agents.Runner.run(agents.Agent(name="a", model="smol"), QUESTION)
        typed = await agents.Runner.run(agents.Agent(name="a", model="smol", output_type=City), "Describe Oslo.")
        options = {"tools": [agents.function_tool(weather)], "tool_use_behavior": "stop_on_first_tool"}
        settings = agents.ModelSettings(extra_body=saying(CALL, "<|im_end|>"))
        called = agents.Runner.run_streamed(
            agents.Agent(name="a", model="smol", model_settings=settings, **options), ASK
        )
        assert [event async for event in called.stream_events()]
        return plain.final_output, typed.final_output, called.final_output

    plain, typed, called = asyncio.run(run())
    assert ("Paris" in plain, type(typed), called) == (True, City, weather("Oslo"))


@pytest.mark.parametrize("provider", ["openai", "openai-chat"])
def test_pydantic_ai_answers_and_parses(server, provider):
    from pydantic_ai import Agent

    assert "Paris" in Agent(f"{provider}:smol").run_sync(QUESTION).output
    assert isinstance(Agent(f"{provider}:smol", output_type=City).run_sync("Describe Oslo.").output, City)


def test_litellm_streams_calls_and_knows_an_overflow(server):
    import litellm

    def complete(text, **options):
        messages = [{"role": "user", "content": text}]
        return litellm.completion("hosted_vllm/smol", messages, api_base=server.url + "/v1", **options)

    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in complete(QUESTION, stream=True))
    tools = [{"type": "function", "function": {"name": "weather"}}]
    (call,) = complete(ASK, tools=tools, extra_body=saying(CALL, "<|im_end|>")).choices[0].message.tool_calls
    assert call.function.arguments == '{"city": "Oslo"}'
    with pytest.raises(litellm.ContextWindowExceededError):
        complete("word " * 3000)


def test_llama_index_indexes_long_documents():
    from llama_index.core import Document, VectorStoreIndex
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding

    texts = [tiny.STORY * 150, "The ferry is late because of the fog. " * 150]
    flags = ["--served-model-name=mini", "--truncate-pooling-inputs"]
    with serving.serve("sentence-transformers/all-MiniLM-L6-v2", *flags) as server:
        embedder = OpenAILikeEmbedding(model_name="mini", api_base=server.url + "/v1", api_key="none")
        index = VectorStoreIndex.from_documents([Document(text=text) for text in texts], embed_model=embedder)
        assert "ferry" in index.as_retriever().retrieve("Why is the boat delayed?")[0].text
