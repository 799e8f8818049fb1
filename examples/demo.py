"""Text, embeddings and a logits processor in one batch."""

import time

from torch import Tensor

from spanwise import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
rows = llm.embed_tokens("The capital of France is")  # any [tokens, hidden size] tensor will do
with_an_e = [token for text, token in llm.get_tokenizer().get_vocab().items() if "e" in text.lower()]


def avoid_the_letter_e(output_ids: list[int], logits: Tensor) -> Tensor:
    logits[with_an_e] = float("-inf")
    return logits


plain = SamplingParams(temperature=0, max_tokens=32, repetition_penalty=1.2)
steered = SamplingParams(temperature=0, max_tokens=32, repetition_penalty=1.2, logits_processors=[avoid_the_letter_e])
cases = {
    'Text: "Hello, my name is"': ("Hello, my name is", plain),
    'Embeddings of "The capital of France is"': ({"prompt_embeds": rows}, plain),
    'Parts: "Fact: ", those embeddings, " a"': ({"parts": ["Fact: ", rows, " a"]}, plain),
    "Those embeddings, and a processor that bans the letter e": ({"prompt_embeds": rows}, steered),
}

began = time.perf_counter()
results = llm.generate([prompt for prompt, _ in cases.values()], [params for _, params in cases.values()])
seconds = time.perf_counter() - began

for title, result in zip(cases, results, strict=True):
    print(f"\n{title}\n  {result.outputs[0].text!r}")
tokens = sum(len(result.outputs[0].token_ids) for result in results)
print(f"\n{tokens} tokens in {seconds:.2f} s: {tokens / seconds:.0f} tokens per second")
