"""Samples three answers to a conversation, and reads the last hidden state of each."""

from spanwise import LLM, SamplingParams

messages = [{"role": "user", "content": "Suggest a name for a lighthouse keeper's cat."}]
with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    (result,) = llm.chat(messages, SamplingParams(n=3, temperature=0.7, seed=1, max_tokens=30, hidden_states="last"))
for output in result.outputs:
    print(f"{output.index}: {output.text!r} ({output.finish_reason}, a state of {len(output.hidden_states)} numbers)")
