"""Times one engine on the standard workloads. Each line of JSON on its input gets one of figures in reply.

turns.py runs this under each engine's own Python, so it needs only the standard library and that engine.
"""

import functools
import importlib
import json
import math
import os
import resource
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# By its path, since a peer's environment has no Spanwise.
WORKLOADS = runpy.run_path(str(Path(__file__).parent.parent / "src/spanwise/bench/workloads.py"))
Workload, LONGEST_CONTEXT = WORKLOADS["Workload"], WORKLOADS["LONGEST_CONTEXT"]

Runner = Callable[[Workload], None]
Scorer = Callable[[list[int]], list[float]]
"""Gives the logprob of each token after the first."""


def log_softmax(logits: Any) -> Any:
    import numpy as np

    logits = logits - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def vllm_like(package: str, model: str, **options: Any) -> tuple[Runner, Scorer]:
    module = importlib.import_module(package)
    llm = module.LLM(model, max_model_len=LONGEST_CONTEXT, **options)

    def score(ids: list[int]) -> list[float]:
        params = module.SamplingParams(max_tokens=1, prompt_logprobs=0)
        entries = llm.generate([{"prompt_token_ids": ids}], params, use_tqdm=False)[0].prompt_logprobs
        return [entry[token].logprob for entry, token in zip(entries[1:], ids[1:], strict=True)]

    return functools.partial(WORKLOADS["run_offline"], llm, module.SamplingParams), score


def transformers(model: str, dtype: str = "float32") -> tuple[Runner, Scorer]:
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

    @torch.inference_mode()
    def score(ids: list[int]) -> list[float]:
        return network(torch.tensor([ids])).logits[0].float().log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()

    return run, score


def shared_length(prompts: list[list[int]]) -> int:
    """Of the prefix that several prompts share."""
    return next((place for place, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1), 0)


def openvino(folder: str, batched_tokens: int, **properties: str) -> tuple[Runner, Scorer]:
    import numpy as np

    core, genai = map(importlib.import_module, ("openvino", "openvino_genai"))

    @functools.cache
    def pipeline(caching: bool) -> Any:
        settings = genai.SchedulerConfig()
        settings.max_num_batched_tokens, settings.cache_size = batched_tokens, 1
        settings.enable_prefix_caching = caching
        return genai.ContinuousBatchingPipeline(folder, settings, "CPU", properties)

    def scores(prompts: list[list[int]]) -> list[list[float]]:
        uncached = pipeline(False)  # a cached prefix gets no logprobs
        config = genai.GenerationConfig(max_new_tokens=0, echo=True, logprobs=1)
        handles = [uncached.add_request(at, core.Tensor(np.array([ids])), config) for at, ids in enumerate(prompts)]
        while uncached.has_non_finished_requests():
            uncached.step()
        found = [[score for part in handle.read_all() for score in part.generated_log_probs] for handle in handles]
        if list(map(len, found)) != list(map(len, prompts)):
            raise RuntimeError("OpenVINO did not score every token.")
        return [own[1:] for own in found]

    def run(workload: Workload) -> None:
        if workload.scored:
            scores(workload.prompts)
            return
        if shared := shared_length(workload.prompts):  # its cache holds only what an earlier step computed
            run(Workload([workload.prompts[0][: shared + 1]], [1]))
        configs = [genai.GenerationConfig(max_new_tokens=count, ignore_eos=True) for count in workload.counts]
        results = pipeline(True).generate([core.Tensor(np.array([ids])) for ids in workload.prompts], configs)
        if [len(result.m_generation_ids[0]) for result in results] != workload.counts:
            raise RuntimeError("OpenVINO did not generate the requested numbers of tokens.")

    return run, lambda ids: scores([ids])[0]


class LlamaCpp:
    """Drives its C interface at its best: all sequences in one batch, and a shared prefix computed once."""

    BATCH = 512

    def __init__(self, path: str, **settings: object) -> None:
        """`settings` overrule fields of its context's."""
        self._settings = settings
        self.api = api = importlib.import_module("llama_cpp")
        api.llama_backend_init()
        self.model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))
        self.batch = api.llama_batch_init(self.BATCH, 0, 1)
        self.context = functools.cache(self._new_context)

    def __call__(self, workload: Workload) -> None:
        prompts, shared = workload.prompts, shared_length(workload.prompts)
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

    def score(self, ids: list[int]) -> list[float]:
        return log_softmax(self.logits(ids[:-1]))[range(len(ids) - 1), ids[1:]].tolist()

    def logits(self, ids: list[int]) -> Any:
        """`[positions, vocabulary]`."""
        import numpy as np

        context, batch, logits = self.context(True), self.batch, np.empty((len(ids), self.vocab_size), np.float32)
        self.api.llama_memory_clear(self.api.llama_get_memory(context), False)
        for start in range(0, len(ids), self.BATCH):
            places = range(start, min(start + self.BATCH, len(ids)))
            batch.n_tokens = len(places)
            for row, place in enumerate(places):
                batch.seq_id[row][0], batch.n_seq_id[row], batch.pos[row] = 0, 1, place
                batch.token[row], batch.logits[row] = ids[place], True
            if self.api.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
            logits[places] = np.ctypeslib.as_array(self.api.llama_get_logits(context), [len(places), self.vocab_size])
        return logits

    def _new_context(self, one_cache: bool) -> Any:
        """Unrelated sequences run faster with a cache each, unless the model is a hybrid."""
        settings = self.api.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
        settings.kv_unified, settings.n_seq_max, settings.n_ctx = one_cache, 32, 8192
        for name, value in self._settings.items():
            setattr(settings, name, value)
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


ENGINES: dict[str, Callable[..., tuple[Runner, Scorer]]] = {
    "spanwise": functools.partial(vllm_like, "spanwise"),
    "vllm": functools.partial(vllm_like, "vllm"),
    "transformers": transformers,
    "openvino": openvino,
    "llama.cpp": lambda path, **settings: (peer := LlamaCpp(path, **settings), peer.score),
}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # engines print too
    job, began = json.loads(input()), time.perf_counter()
    runner, scorer = ENGINES[job["engine"]](job["model"], **job["options"])
    runner(Workload([[5, 6, 7]], [1]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"start": time.perf_counter() - began, "memory": peak / 1e6}), file=replies)
    for request in map(json.loads, sys.stdin):
        if "passages" in request:
            scores = [score for ids in request["passages"] for score in scorer(ids)]
            figures = {"perplexity": math.exp(-sum(scores) / len(scores))}
        else:
            name, number, vocab_size = request["workload"], request["round"], WORKLOADS["SAFE_VOCABULARY"]
            if number == 0:
                runner(WORKLOADS["warm_up"](name, vocab_size))
            workload, began = WORKLOADS["make_workload"](name, vocab_size, number), time.perf_counter()
            runner(workload)
            figures = {name: time.perf_counter() - began}
        print(json.dumps(figures), file=replies)


if __name__ == "__main__":
    main()
