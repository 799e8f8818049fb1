"""Makes a steering vector from contrasting prompts, and answers each question with and without it in one batch."""

import torch

from spanwise import LLM, SamplingParams, Steering

LAYER = 14
SCALES = {"gloomy": -1.5, "plain": 0, "cheerful": 1.5}
CONTRASTS = [
    ("I feel wonderful, happy and full of joy", "I feel terrible, sad and full of despair"),
    ("What a delightful, sunny, lovely day", "What a miserable, gloomy, awful day"),
    ("Everything is great and I love my life", "Everything is hopeless and I hate my life"),
    ("We laughed and celebrated with our friends", "We cried and mourned in lonely silence"),
]

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
reading = SamplingParams(max_tokens=0, hidden_states="all", hidden_layers=[LAYER])


def mean_state(texts: tuple[str, ...]) -> torch.Tensor:
    """The first position is left out: as the attention sink, it is far larger than the rest."""
    results = llm.generate(texts, reading, use_tqdm=False)
    return sum(result.outputs[0].hidden_states[0, 1:].mean(0) for result in results) / len(texts)


happy, sad = map(mean_state, zip(*CONTRASTS, strict=True))
params = [
    SamplingParams(temperature=0, max_tokens=32, repetition_penalty=1.2, steering=[Steering(happy - sad, LAYER, scale)])
    for scale in SCALES.values()
]
for question in ("Describe a walk in the park.", "What do you think of Mondays?"):
    print(question)
    results = llm.chat([[{"role": "user", "content": question}]] * len(params), params, use_tqdm=False)
    for name, result in zip(SCALES, results, strict=True):
        print(f"  {name:>8}: {' '.join(result.outputs[0].text.split())}")
