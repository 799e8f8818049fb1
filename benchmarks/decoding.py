"""Times beams, a grammar, adapters and speculation on SmolLM2-135M, each beside what it is measured against.

The two sides take turns in each round, so that drift affects both alike, and they generate equally many tokens.
"whole" includes the prompt, and "decode" runs from a lone request's first token to its last.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from spanwise import LLM, LoRARequest, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTES = (
    "The keeper climbed the stairs each night and wrote the weather in a book. On Monday a storm broke two panes of "
    "the lantern, and the supply boat turned back at the reef. He mended the glass with tar and canvas, trimmed the "
    "wick, and counted nine ships before dawn. By Thursday the wind had dropped, so his daughter rowed out with bread, "
    "oil and a letter from the harbour office, which asked why the light had burned so low."
)
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "hobbies": {"type": "array", "items": {"type": "string"}, "minItems": 5},
        "biography": {"type": "string"},
    },
    "required": ["name", "age", "hobbies", "biography"],
    "additionalProperties": False,
}
PEER: dict[str, str] = {}
NGRAM: dict[str, Any] = {"method": "ngram"}

Sides = dict[str, Callable[[], Any]]


def load(**options: Any) -> LLM:
    return LLM(MODEL, enable_prefix_caching=False, max_model_len=2048, **options)


def greedy(tokens: int, **options: Any) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **options)


def asking(llm: LLM, question: str, opening: str = "") -> str:
    chat = [{"role": "user", "content": question}]
    return llm.get_tokenizer().apply_chat_template(chat, add_generation_prompt=True, tokenize=False) + opening


def beams(tokens: int) -> Sides:
    import transformers

    llm, peer = load(), transformers.AutoModelForCausalLM.from_pretrained(MODEL, **PEER)
    ids = llm.get_tokenizer().encode("The old bridge over the river")
    options = {"num_beams": 5, "do_sample": False, "max_new_tokens": tokens, "min_new_tokens": tokens}
    params = greedy(tokens, use_beam_search=True, best_of=5, repetition_penalty=1.1)
    return {
        "five beams": lambda: llm.generate(ids, params, use_tqdm=False),
        f"Transformers, {peer.dtype}": lambda: peer.generate(torch.tensor([ids]), repetition_penalty=1.1, **options),
    }


def schema(tokens: int) -> Sides:
    llm, params = load(), greedy(tokens, structured_outputs={"json": PERSON})
    prompt = asking(llm, "Invent a person, and describe them in JSON.")
    made = len(llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids)
    return {
        f"a JSON schema, {made} tokens": lambda: llm.generate(prompt, params, use_tqdm=False),
        "no grammar": lambda: llm.generate(prompt, greedy(made), use_tqdm=False),
    }


def adapters(tokens: int) -> Sides:
    import peft
    import transformers

    llm, scratch = load(), tempfile.TemporaryDirectory()
    for seed in range(4):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=16, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
        tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(MODEL), config)
        tuned.save_pretrained(Path(scratch.name, str(seed)), save_embedding_layers=False)
    words = NOTES.split()
    prompts = [" ".join(words[at : at + 30]) for at in range(16)]

    def with_adapters() -> None:
        four = [LoRARequest(str(seed), 1 + seed, str(Path(scratch.name, str(seed)))) for seed in range(4)]
        llm.generate(prompts, greedy(tokens), lora_request=four * 4, use_tqdm=False)

    return {
        "16 prompts over four adapters": with_adapters,
        "the base model": lambda: llm.generate(prompts, greedy(tokens), use_tqdm=False),
    }


def speculating(tokens: int, question: str, opening: str = "", **options: Any) -> Sides:
    plain, fast = load(), load(speculative_config=NGRAM)
    prompt = asking(plain, question, opening)
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, seed=0, **options)
    expected, output = (llm.generate(prompt, params, use_tqdm=False)[0].outputs[0] for llm in (plain, fast))
    if output.token_ids != expected.token_ids:
        raise SystemExit("Speculation changed a token.")
    known = set(itertools.pairwise(plain.get_tokenizer().encode(prompt)))
    copied = statistics.mean(pair in known for pair in itertools.pairwise(output.token_ids))
    return {
        f"n-gram, {copied:.0%} of pairs in the prompt": lambda: fast.generate(prompt, params, use_tqdm=False),
        "no speculation": lambda: plain.generate(prompt, params, use_tqdm=False),
    }


def editing(tokens: int) -> Sides:
    question = f"Copy this text, changing Monday to Friday:\n\n{NOTES}"
    return speculating(tokens, question, "The keeper climbed", temperature=0)


def free_text(tokens: int) -> Sides:
    return speculating(tokens, "Tell me a long story about the sea.", temperature=1)


def timed(work: Callable[[], Any]) -> dict[str, float]:
    time.sleep(0.3)  # lets the other side's threads stop spinning
    began = time.perf_counter()
    results = work()
    seconds = {"whole": time.perf_counter() - began}
    if isinstance(results, list) and len(results) == 1 and (times := results[0].metrics):
        seconds["decode"] = times.last_token_time - times.first_token_time
    return seconds


def race(sides: Sides, rounds: int) -> None:
    runs = [[timed(work) for work in sides.values()] for _ in range(1 + rounds)][1:]  # the first warms up
    print(" against ".join(sides))
    for span in (span for span in runs[0][0] if span in runs[0][1]):
        own, other = ([run[side][span] for run in runs] for side in range(2))
        ratios = [theirs / ours for ours, theirs in zip(own, other, strict=True)]
        print(
            f"  {span}: {statistics.median(own):.3f} s against {statistics.median(other):.3f} s, "
            f"speed {statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (beams, schema, adapters, editing, free_text)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, help="by default 3 for beams and adapters, and 9 for the shorter parts")
    parser.add_argument("--tokens", type=int, default=90)
    parser.add_argument("--num-speculative-tokens", type=int, help="in place of the default")
    parser.add_argument("--peer-dtype", default="float32", help="try bfloat16 too, on a CPU that has it")
    arguments = parser.parse_args()
    PEER["dtype"] = arguments.peer_dtype
    NGRAM["num_speculative_tokens"] = arguments.num_speculative_tokens
    for chosen in arguments.only:
        race(parts[chosen](arguments.tokens), arguments.rounds or (3 if chosen in ("beams", "adapters") else 9))
