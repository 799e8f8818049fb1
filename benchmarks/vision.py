"""Times SmolVLM on a 640 × 480 image beside Transformers, then a second question, then a stream beside an image."""

import asyncio
import statistics
import time
from itertools import pairwise

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from spanwise import AsyncEngineArgs, AsyncLLM, SamplingParams

MODEL, TOKENS, ROUNDS = "HuggingFaceTB/SmolVLM-256M-Instruct", 32, 2
processor = AutoProcessor.from_pretrained(MODEL)
network = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
engine = AsyncLLM(AsyncEngineArgs(MODEL))
pixels = np.random.default_rng(0)


def new_image() -> Image.Image:
    return Image.fromarray(pixels.integers(0, 256, (480, 640, 3), np.uint8))


async def ours(image: Image.Image | None, question: str, tokens: int = TOKENS) -> tuple[list[float], int]:
    """When each token came, and how many of the prompt's were cached."""
    prompt, began = {"prompt": question, "multi_modal_data": {"image": image}}, time.perf_counter()
    outputs = engine.generate(prompt, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), question)
    seen = [(time.perf_counter() - began, output.num_cached_tokens) async for output in outputs]
    return [seconds for seconds, _ in seen], seen[0][1]


def theirs(image: Image.Image, question: str) -> float:
    began, turn = (
        time.perf_counter(),
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]},
    )
    inputs = processor(
        text=processor.apply_chat_template([turn], add_generation_prompt=True), images=[image], return_tensors="pt"
    )
    network.generate(**inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
    return time.perf_counter() - began


async def main() -> None:
    rounds = []
    for _ in range(ROUNDS):
        first, _ = await ours(image := new_image(), "Describe it.")
        second, cached = await ours(image, "What colour is it?")
        rounds.append((first[-1], theirs(image, "Describe it."), first[0], second[0]))
    total, peer, first_wait, second_wait = map(statistics.mean, zip(*rounds, strict=True))
    print(f"Spanwise {total:.2f} s, Transformers {peer:.2f} s: {peer / total:.2f}×")
    print(
        f"First token after {first_wait:.2f} s; of a second question, {second_wait:.2f} s with {cached} tokens cached"
    )
    _, (stream, _) = await asyncio.gather(ours(new_image(), "Describe it.", 1), ours(None, "Once upon a time", 200))
    gaps = [later - earlier for earlier, later in pairwise(stream)]
    print(f"A stream beside an image waits {statistics.median(gaps):.2f} s a token, and {max(gaps):.2f} s at most")


asyncio.run(main())
