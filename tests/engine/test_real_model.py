"""SmolLM2-135M-Instruct against Transformers, and the examples that run on it."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from spanwise import LLM
from tests.support import serving
from tests.support.tiny import (
    SMOL,
    STORY,
    greedy,
    prompt_scores,
    real_reference,
    reference_greedy,
    reference_scores,
    run,
    tokens,
)

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


def test_float32_equals_the_reference():
    model, tokenizer = real_reference()
    with LLM(SMOL, dtype="float32") as llm:
        for result in llm.generate(
            ["def fibonacci(n):", "请介绍一下太阳系。", STORY * 20], greedy(5, prompt_logprobs=0)
        ):
            ids = tokenizer.encode(result.prompt)
            assert prompt_scores(result) == pytest.approx(reference_scores(model, ids), abs=1e-3)
            assert tokens(result) == reference_greedy(model, ids, 5)


def test_the_default_precision_chats_and_takes_embeddings():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(SMOL) as llm:
        (answer,) = llm.chat(messages, greedy(20, ignore_eos=False))
        assert (
            answer.prompt_token_ids
            == real_reference()[1].apply_chat_template(messages, add_generation_prompt=True).input_ids
        )
        assert "Paris" in answer.outputs[0].text
        embedded = run(llm, llm.embed_tokens(answer.prompt), greedy(20, ignore_eos=False))
        assert embedded.outputs == answer.outputs


SLOW_EXAMPLES = {"call_tools", "chat", "describe_image", "reinforce", "steer", "streaming"}


@pytest.mark.parametrize(
    "example",
    [pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem in SLOW_EXAMPLES)) for path in EXAMPLES],
)
def test_the_examples_run(example, tmp_path):
    with serving.serve(SMOL) if example.stem == "call_tools" else contextlib.nullcontext() as server:
        arguments = [f"{server.url}/v1"] if server else []
        finished = subprocess.run([sys.executable, example, *arguments], capture_output=True, text=True, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.strip()
    assert "WARNING" not in finished.stderr
