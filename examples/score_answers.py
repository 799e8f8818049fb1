"""Multiple choice by prompt logprobs. The question is computed and scored once for all the answers."""

from spanwise import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
question = "Here is a short quiz about the solar system, with one right answer.\nThe planet closest to the Sun is"
answers = [" Mercury", " Neptune", " the Moon", " a teapot"]

start = len(llm.get_tokenizer().encode(question))
results = llm.generate([question + answer for answer in answers], SamplingParams(max_tokens=0, prompt_logprobs=0))
for answer, result in zip(answers, results, strict=True):
    positions = zip(result.prompt_logprobs[start:], result.prompt_token_ids[start:], strict=True)
    total = sum(entry[token].logprob for entry, token in positions)
    print(f"{total:7.2f} {answer} ({result.num_cached_tokens} tokens from the cache)")
