"""Times the generation of a step of TRL's GRPOTrainer, on Spanwise and on TRL's own paths through Transformers.

Spanwise's time includes taking all the trainer's weights. Every completion has the same length, so that each side
does the same work. It needs `pip install trl`.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any

import spanwise.as_vllm  # noqa: F401

# isort: split
import datasets
import torch
import trl
from turns import SETTLING_SECONDS, medians_in_turns


def side(options: argparse.Namespace, folder: str, dtype: str, **settings: Any) -> Callable[[int], dict[str, float]]:
    rows = options.prompts * options.generations
    sizes = {"per_device_train_batch_size": rows, "num_generations": options.generations}
    least = {"min_tokens" if settings.get("use_vllm") else "min_new_tokens": options.tokens}
    settings |= {"max_completion_length": options.tokens, "generation_kwargs": least}
    args = trl.GRPOConfig(folder, use_cpu=True, bf16=False, model_init_kwargs={"dtype": dtype}, **sizes, **settings)
    data = datasets.Dataset.from_dict({"prompt": ["unused"] * rows})
    trainer = trl.GRPOTrainer(
        options.model, lambda completions, **_: [0.0] * len(completions), args, train_dataset=data
    )

    def turn(number: int) -> dict[str, float]:
        seeded = torch.Generator().manual_seed(number)
        prompts = torch.randint(100, 40000, (options.prompts, options.prompt_tokens), generator=seeded)
        trainer.state.global_step += 1  # so that the weights are sent
        time.sleep(SETTLING_SECONDS)
        began = time.perf_counter()
        completions, *_ = trainer._generate_single_turn(
            prompts.repeat_interleave(options.generations, 0).tolist(), None, options.generations
        )
        return {"seconds": time.perf_counter() - began, "tokens": sum(map(len, completions))}

    turn(options.rounds)
    return turn


def main(options: argparse.Namespace) -> None:
    sides: dict[str, tuple[str, dict[str, Any]]] = {
        "Spanwise, from float32 weights": ("float32", {"use_vllm": True, "vllm_mode": "colocate"}),
        **{f"Transformers, {dtype}": (dtype, {}) for dtype in options.dtypes},
        **{
            f"Transformers, {dtype}, static cache": (dtype, {"cache_implementation": "static"})
            for dtype in options.dtypes
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        turns = [side(options, folder, dtype, **settings) for dtype, settings in sides.values()]
        results = medians_in_turns(turns, options.rounds)
    for name, own in zip(sides, results, strict=True):
        ratio = own["seconds"] / results[0]["seconds"]
        print(f"{name:42}{own['seconds']:7.2f} s {ratio:6.2f}× the time, for {own['tokens']:.0f} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--generations", type=int, default=8, help="completions of each prompt")
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=128, help="in each completion")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="of the trainers that generate")
    parser.add_argument("--rounds", type=int, default=3)
    main(parser.parse_args())
