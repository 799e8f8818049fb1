"""Times SmolVLM on a 640 × 480 image beside Transformers and OpenVINO, at like precision.

Then it times Spanwise alone on a second question, and on a stream beside an image. OpenVINO lives in an environment of
its own, with `pip install optimum-intel "transformers<5"`, since its exporter refuses SmolVLM on a later Transformers.
"""

import argparse
import asyncio
import statistics
import time
from itertools import pairwise

from encoder_engines import ANSWER_TOKENS, QUESTION, SMOLVLM, new_image
from encoder_race import parser_of, race, show_header, show_row, show_times
from PIL import Image

from spanwise import AsyncEngineArgs, AsyncLLM, SamplingParams


def answer(args: argparse.Namespace) -> None:
    for precision in args.precisions:
        finishes = race("image", precision, args, {"openvino": [{"streams": count} for count in args.streams]})
        show_times(f"SmolVLM-256M, one image and {ANSWER_TOKENS} tokens, {precision}", finishes)
        theirs = finishes["pytorch"].result
        shared = {engine: str((own.result == theirs).cumprod().sum()) for engine, own in finishes.items()}
        show_row("Tokens before it parts from PyTorch's answer", shared)


async def ask(engine: AsyncLLM, image: Image.Image | None, question: str, tokens: int) -> tuple[list[float], int]:
    """When each token came, and how many of the prompt's were cached."""
    prompt, began = {"prompt": question, "multi_modal_data": {"image": image}}, time.perf_counter()
    outputs = engine.generate(prompt, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), question)
    seen = [(time.perf_counter() - began, output.num_cached_tokens) async for output in outputs]
    return [seconds for seconds, _ in seen], seen[0][1]


async def waits(engine: AsyncLLM) -> None:
    (first,), _ = await ask(engine, image := new_image(0), QUESTION, 1)
    (second,), cached = await ask(engine, image, "What colour is it?", 1)
    show_row("The first token, at the default dtype", {"spanwise": f"{first:.2f}"})
    show_row(f"That of a second question, with {cached} positions from the cache", {"spanwise": f"{second:.2f}"})
    (busy, _), (stream, _) = await asyncio.gather(
        ask(engine, new_image(1), QUESTION, 1), ask(engine, None, "Once upon a time", 200)
    )
    gaps = [later - earlier for earlier, later in pairwise(stream) if earlier < busy[0]]
    cell = f"{statistics.median(gaps):.2f}, and {max(gaps):.2f} at most"
    show_row("Another stream's token, while an image is encoded", {"spanwise": cell})


def main() -> None:
    args = parser_of(__doc__, ["answer", "waits"]).parse_args()
    show_header()
    if "answer" in args.only:
        answer(args)
    if "waits" in args.only:
        asyncio.run(waits(AsyncLLM(AsyncEngineArgs(SMOLVLM))))


if __name__ == "__main__":
    main()
