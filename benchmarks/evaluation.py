"""Times lm-evaluation-harness through the server, beside its own `hf` backend, and compares their results.

It needs the packages in tests/clients.txt. The tasks are made here, so no data set is downloaded: five-shot questions
with four answers to score, and a smaller set to answer by generating. Loading the model is not timed on either side.
"""

import argparse
import contextlib
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

PEOPLE = ["Anna", "Boris", "Chen", "Dalia", "Emeka", "Freya", "Goran", "Hana"]
THINGS = ["a red bicycle", "an old map", "a jar of honey", "two brass keys", "a woollen scarf", "a box of chalk"]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "answer": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "target_delimiter": " ",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 12, "do_sample": False},
        "filter_list": [{"name": "trimmed", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match"}],
    },
}


def question(draw: random.Random) -> dict[str, Any]:
    people, things, label = draw.sample(PEOPLE, 4), draw.sample(THINGS, 4), draw.randrange(4)
    facts = " ".join(f"{person} has {thing}." for person, thing in zip(people, things, strict=True))
    return {"text": f"{facts}\nQuestion: What does {people[label]} have?\nAnswer:", "choices": things, "label": label}


def write_tasks(folder: Path, questions: int) -> None:
    draw = random.Random(0)
    for name, fields in TASKS.items():
        files = {}
        for split, count in (("train", 50), ("test", questions if name == "choose" else max(1, questions // 4))):
            files[split] = str(path := folder / f"{name}-{split}.jsonl")
            path.write_text("\n".join(json.dumps(question(draw)) for _ in range(count)))
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")}}
        splits = {"training_split": "train", "test_split": "test", "num_fewshot": 5}
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "text"} | data | splits | fields))


@contextlib.contextmanager
def serving(*arguments: str) -> Iterator[str]:
    command = [sys.executable, "-m", "spanwise", "serve", *arguments, "--port", "0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while not (address := re.search(r"Serving on (\S+)\n", Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.1)
            yield address[1]
        finally:
            server.terminate()


def evaluate(backend: Any, tasks: TaskManager) -> dict[str, Any]:
    began = time.perf_counter()
    found = lm_eval.simple_evaluate(backend, tasks=list(TASKS), task_manager=tasks, bootstrap_iters=0)
    seconds, samples = time.perf_counter() - began, found["samples"]
    return {
        "seconds": seconds,
        "scores": {
            f"{task} {key.partition(',')[0]}": value
            for task, results in found["results"].items()
            for key, value in results.items()
            if "," in key and "stderr" not in key
        },
        "choices": [choice for sample in samples["choose"] for choice in sample["filtered_resps"]],
        "answers": [sample["filtered_resps"][0] for sample in samples["answer"]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=48)
    parser.add_argument("--batch-size", type=int, default=8, help="of both backends")
    parser.add_argument("--dtype", default="float32", help="the server's; the hf backend runs in float32")
    parser.add_argument("--output", type=Path, help="a file for every result, as JSON")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        write_tasks(Path(folder), args.questions)
        tasks = TaskManager(include_path=folder, include_defaults=False)
        tasks.load(list(TASKS))  # so that neither side pays for the first reading of the data
        with serving(args.model, "--dtype", args.dtype) as url:
            backend = LocalCompletionsAPI(
                model=args.model, base_url=f"{url}/v1/completions", batch_size=args.batch_size
            )
            served = evaluate(backend, tasks)
        own = evaluate(HFLM(args.model, device="cpu", dtype="float32", batch_size=args.batch_size), tasks)

    for name, result in (("local-completions", served), ("hf", own)):
        print(f"{name}: {result['seconds']:.1f} s, {result['scores']}")
    gap = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(served["choices"], own["choices"], strict=True))
    print(
        f"The server takes {served['seconds'] / own['seconds']:.0%} of the time. Log-likelihoods differ by {gap:.1e}."
    )
    if args.output:
        args.output.write_text(json.dumps({"served": served, "hf": own}))


if __name__ == "__main__":
    main()
