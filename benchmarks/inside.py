"""Times steering, latent steps, guidance and new weights, each in turns with what it is compared to."""

import argparse
import time
from collections.abc import Callable

import torch
import transformers
from turns import SETTLING_SECONDS, medians_in_turns

from spanwise import LLM, SamplingParams, Steering

BATCH, PROMPT_TOKENS, NEW_TOKENS = 32, 32, 64


def compare(title: str, rounds: int, sides: dict[str, Callable[[], object]], tokens: int = 0) -> None:
    """Prints each side's median time, and its ratio to the first's."""

    def timed(work: Callable[[], object]) -> Callable[[int], dict[str, float]]:
        def turn(_: int) -> dict[str, float]:
            time.sleep(SETTLING_SECONDS)
            began = time.perf_counter()
            work()
            return {"seconds": time.perf_counter() - began}

        work()
        return turn

    seconds = [own["seconds"] for own in medians_in_turns(list(map(timed, sides.values())), rounds)]
    print(title)
    for name, own in zip(sides, seconds, strict=True):
        rate = f"{tokens / own:7.0f} tokens/s" if tokens else ""
        print(f"  {name:44}{own * 1000:8.1f} ms {own / seconds[0]:6.2f}× the time {rate}", flush=True)


class Cases:
    def __init__(self, model: str, rounds: int) -> None:
        self.name, self.rounds, self.llm = model, rounds, LLM(model)
        self.config = transformers.AutoConfig.from_pretrained(model)

    def generate(self, params: list[SamplingParams]) -> None:
        """The prompts are new each time, so that nothing comes from the prefix cache."""
        self.llm.generate(self.prompts(len(params)), params, use_tqdm=False)

    def prompts(self, count: int) -> torch.Tensor:
        return torch.randint(100, self.config.vocab_size, (count, PROMPT_TOKENS))

    def reference(self, dtype: torch.dtype) -> transformers.PreTrainedModel:
        return transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=dtype).requires_grad_(False)

    def steering(self) -> None:
        layers, vectors = self.config.num_hidden_layers, torch.randn(BATCH, self.config.hidden_size)

        def steered(edited: range) -> Callable[[], None]:
            params = [greedy(steering=[Steering(own, layer) for layer in edited]) for own in vectors]
            return lambda: self.generate(params)

        def with_hooks(dtype: torch.dtype) -> Callable[[], object]:
            model, added = self.reference(dtype), vectors[:, None].to(dtype)
            model.model.layers[layers // 2].register_forward_pre_hook(lambda _, own: (own[0] + added, *own[1:]))
            options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
            return lambda: model.generate(ids := self.prompts(BATCH), attention_mask=torch.ones_like(ids), **options)

        one_layer, title = steered(range(layers // 2, layers // 2 + 1)), f"A batch of {BATCH}, each with its own vector"
        sides = {"plain": lambda: self.generate([greedy()] * BATCH), "steered at one layer": one_layer}
        compare(title, self.rounds, sides, BATCH * NEW_TOKENS)
        hooked = {f"Transformers with hooks, {own}": with_hooks(own) for own in (torch.bfloat16, torch.float32)}
        compare(title, min(3, self.rounds), {"steered at one layer": one_layer} | hooked, BATCH * NEW_TOKENS)
        sides = {"plain": sides["plain"], "steered at every layer": steered(range(layers))}
        compare(title, self.rounds, sides, BATCH * NEW_TOKENS)

    def one_stream(self) -> None:
        params = {
            "plain tokens": greedy(),
            "latent steps, hidden": greedy(1, latent_steps=NEW_TOKENS - 1),
            "latent steps, soft": greedy(1, latent_steps=NEW_TOKENS - 1, latent_input="soft"),
            "guided tokens": greedy(guidance_scale=1.5, negative_prompt=list(range(100, 108))),
        }
        sides = {name: lambda own=own: self.generate([own]) for name, own in params.items()}
        compare("One stream", self.rounds, sides, NEW_TOKENS)

    def weights(self) -> None:
        for dtype in (torch.bfloat16, torch.float32):
            self._weights(dict(self.reference(dtype).named_parameters()), dtype)

    def _weights(self, tensors: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}  # no longer mapped from the file
        copies = {name: tensor.clone() for name, tensor in tensors.items()}

        def one_at_a_time() -> None:
            for item in tensors.items():
                self.llm.load_weights([item])

        def with_a_step() -> None:
            one_at_a_time()
            self.llm.generate([[100]], greedy(1), use_tqdm=False)

        sides = {
            "copying into tensors that exist": lambda: [copies[name].copy_(own) for name, own in tensors.items()],
            "cloning": lambda: [own.clone() for own in tensors.values()],
            "load_weights, all in one call": lambda: self.llm.load_weights(tensors),
            "load_weights, one tensor a call": one_at_a_time,
            "the same, and then one token": with_a_step,
        }
        compare(f"All the weights, from {dtype}", self.rounds, sides)


def greedy(max_tokens: int = NEW_TOKENS, **options: object) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **options)


def main() -> None:
    names = ["steering", "one_stream", "weights"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    cases = Cases(args.model, args.rounds)
    for name in args.only:
        getattr(cases, name)()


if __name__ == "__main__":
    main()
