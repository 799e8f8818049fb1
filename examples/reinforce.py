"""A short RL loop: Spanwise samples, Transformers learns, and each step's weights go back into the engine.

The reward is the share of an answer's letters that are capitals, so the model learns to shout. It needs
`pip install transformers`.
"""

import torch
import transformers

from spanwise import LLM, SamplingParams

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 15
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Write a slogan for a bakery."}]


def reward(text: str) -> float:
    letters = [character for character in text if character.isalpha()]
    return sum(letter.isupper() for letter in letters) / max(len(letters), 20)


llm = LLM(MODEL)
policy = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
optimiser = torch.optim.Adam(policy.parameters(), lr=3e-5)

for step in range(STEPS):
    params = SamplingParams(n=16, max_tokens=12, ignore_eos=True, seed=100 * step)
    (result,) = llm.chat(CHAT, params, use_tqdm=False)
    rewards = torch.tensor([reward(output.text) for output in result.outputs])
    print(f"step {step:2}  reward {rewards.mean():.2f}  {result.outputs[0].text!r}", flush=True)

    answers = torch.tensor([output.token_ids for output in result.outputs])
    ids = torch.cat([torch.tensor(result.prompt_token_ids).expand(len(answers), -1), answers], 1)
    logits = policy(ids[:, :-1], logits_to_keep=answers.shape[1]).logits
    logprobs = logits.log_softmax(-1).gather(2, answers[..., None]).sum((1, 2))
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    optimiser.zero_grad()
    (-advantages * logprobs).mean().backward()
    optimiser.step()
    llm.load_weights(policy.named_parameters())
