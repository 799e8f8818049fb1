"""An answer that parses as a pydantic model, then the three likeliest answers that match a pattern."""

from typing import Literal

from pydantic import BaseModel, Field

from spanwise import LLM, SamplingParams, StructuredOutputsParams


class City(BaseModel):
    name: str = Field(max_length=30)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]
    is_capital: bool


with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    params = SamplingParams(temperature=0, max_tokens=100, structured_outputs=StructuredOutputsParams(json=City))
    (result,) = llm.chat([{"role": "user", "content": "Describe Oslo in JSON."}], params)
    print(repr(City.model_validate_json(result.outputs[0].text)))

    params = SamplingParams(temperature=0, use_beam_search=True, n=3, structured_outputs={"regex": r" \d{4}"})
    for output in llm.generate("The Second World War ended in", params)[0].outputs:
        print(f"{output.text} ({output.cumulative_logprob:.2f})")
