"""Streams an answer from AsyncLLM, with DRY repetition control."""

import asyncio

from spanwise import AsyncEngineArgs, AsyncLLM, DryProcessor, SamplingParams
from spanwise.sampling_params import RequestOutputKind


async def main() -> None:
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model="HuggingFaceTB/SmolLM2-135M-Instruct"))
    dry = DryProcessor(tokenizer=engine.get_tokenizer())
    params = SamplingParams(temperature=0, max_tokens=60, logits_processors=[dry], output_kind=RequestOutputKind.DELTA)
    async for result in engine.generate("The sea is", params, request_id="sea"):
        print(result.outputs[0].text, end="", flush=True)
    print()
    engine.shutdown()


asyncio.run(main())
