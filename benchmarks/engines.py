"""Times one engine on the standard workloads, and prints its seconds as a line of JSON.

compare.py runs this under each engine's own Python, so it needs only the standard library and that engine.
"""

import functools
import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent.parent / "src"))  # a peer's environment has no Spanwise
from spanwise.bench.workloads import (
    DESCRIPTIONS,
    LONGEST_CONTEXT,
    SAFE_VOCABULARY,
    Workload,
    median_seconds,
    run_offline,
)

Runner = Callable[[Workload], None]


def vllm_like(package: str, model: str, **options: Any) -> Runner:
    module = importlib.import_module(package)
    llm = module.LLM(model, max_model_len=LONGEST_CONTEXT, **options)
    return functools.partial(run_offline, llm, module.SamplingParams)


def transformers(model: str, dtype: str = "float32") -> Runner:
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    @torch.inference_mode()
    def run(workload: Workload) -> None:
        rows = [torch.tensor(prompt) for prompt in workload.prompts]
        if workload.scored:
            for row in rows:
                network(row[None]).logits.log_softmax(-1)
        else:
            ids, most = torch.nn.utils.rnn.pad_sequence(rows, True, padding_side="left"), max(workload.counts)
            network.generate(ids, attention_mask=ids.sign(), do_sample=False, min_new_tokens=most, max_new_tokens=most)

    return run


class LlamaCpp:
    """Drives its C interface at its best: all sequences in one batch, and a shared prefix computed once."""

    BATCH = 512

    def __init__(self, path: str) -> None:
        self.api = api = importlib.import_module("llama_cpp")
        api.llama_backend_init()
        self.model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))
        self.batch = api.llama_batch_init(self.BATCH, 0, 1)
        self.context = functools.cache(self._new_context)

    def __call__(self, workload: Workload) -> None:
        prompts = workload.prompts
        columns = enumerate(zip(*prompts, strict=False))
        shared = next((place for place, column in columns if len(set(column)) > 1), 0)
        context = self.context(len(prompts) == 1 or shared > 0)
        memory = self.api.llama_get_memory(context)
        self.api.llama_memory_clear(memory, False)
        if shared:
            self._advance(context, {0: prompts[0][:shared]}, {0: 0})
            for other in range(1, len(prompts)):
                self.api.llama_memory_seq_cp(memory, 0, other, 0, shared)
        texts, fed = dict(enumerate(map(list, prompts))), dict.fromkeys(range(len(prompts)), shared)
        while texts:
            self._advance(context, texts, fed)
            texts = {at: text for at, text in texts.items() if len(text) < len(prompts[at]) + workload.counts[at]}

    def _new_context(self, one_cache: bool) -> Any:
        """Unrelated sequences run faster with a cache each."""
        settings = self.api.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
        settings.kv_unified, settings.n_seq_max, settings.n_ctx = one_cache, 32, 8192
        return self.api.llama_init_from_model(self.model, settings)

    def _advance(self, context: Any, texts: dict[int, list[int]], fed: dict[int, int]) -> None:
        """Feeds what is new in each text, and appends its likeliest next token."""
        import numpy as np

        batch, waiting = self.batch, [(at, place) for at in texts for place in range(fed[at], len(texts[at]))]
        fed.update({at: len(text) for at, text in texts.items()})
        while waiting:
            taken, waiting = waiting[: self.BATCH], waiting[self.BATCH :]
            batch.n_tokens = len(taken)
            for row, (at, place) in enumerate(taken):
                batch.seq_id[row][0], batch.n_seq_id[row], batch.pos[row] = at, 1, place
                batch.token[row], batch.logits[row] = texts[at][place], place == fed[at] - 1
            if self.api.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
            for row, (at, _) in enumerate(taken):
                if batch.logits[row]:
                    logits = np.ctypeslib.as_array(self.api.llama_get_logits_ith(context, row), [self.vocab_size])
                    texts[at].append(int(logits.argmax()))


ENGINES: dict[str, Callable[..., Runner]] = {
    "spanwise": functools.partial(vllm_like, "spanwise"),
    "vllm": functools.partial(vllm_like, "vllm"),
    "transformers": transformers,
    "llama.cpp": LlamaCpp,
}

if __name__ == "__main__":
    engine, model, options, rounds = sys.argv[1:]
    began = time.perf_counter()
    runner = ENGINES[engine](model, **json.loads(options))
    runner(Workload([[5, 6, 7]], [1]))
    seconds = {"start": time.perf_counter() - began}
    for name in DESCRIPTIONS:
        if (engine, name) != ("llama.cpp", "score"):  # its server reports no prompt logprobs
            seconds[name] = median_seconds(runner, name, SAFE_VOCABULARY, int(rounds))
    print(json.dumps(seconds), flush=True)
