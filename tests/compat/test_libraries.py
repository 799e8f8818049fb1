"""Libraries that are built on vLLM, unmodified, each in a process where vllm is Spanwise."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a kind of cheese"]},
    {"text": "Water freezes when it is", "choices": ["very cold", "hot"]},
    {"text": "One, two, three,", "choices": ["four", "banana"]},
]


def as_vllm(*arguments, cwd=None):
    command = [sys.executable, "-m", "spanwise.as_vllm", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def result_of(script, *arguments, cwd=None):
    return json.loads(
        as_vllm("-c", f"import json, sys\nMODEL = {MODEL!r}\n{script}", *arguments, cwd=cwd).splitlines()[-1]
    )


def test_lm_evals_vllm_backend_scores_as_its_hf_one(tmp_path):
    (tmp_path / "data.json").write_text(json.dumps(QUESTIONS))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.json"}}, "test_split": "test"}
    tasks = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": 0},
        "loglikelihood_rolling": {"doc_to_target": "text"},
        "generate_until": {
            "doc_to_target": "text",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 12, "temperature": 0},
        },
    }
    for kind, fields in tasks.items():
        task = {"task": kind, "output_type": kind, "doc_to_text": "text", **source, **fields}
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task))

    def answers(backend, *flags):
        options = "--tasks", ",".join(tasks), "--include_path", ".", "--log_samples", "--output_path", backend
        as_vllm(
            "-m",
            "lm_eval",
            "--model",
            backend,
            "--model_args",
            f"pretrained={MODEL},dtype=float32",
            *options,
            *flags,
            cwd=tmp_path,
        )
        files = (next((tmp_path / backend).rglob(f"samples_{kind}_*")) for kind in tasks)
        choices, rolling, texts = (
            [json.loads(line)["filtered_resps"] for line in own.read_text().splitlines()] for own in files
        )
        return [float(score) for own in choices for score, _ in own] + [float(own[0]) for own in rolling], texts

    (scores, texts), (expected_scores, expected_texts) = answers("vllm"), answers("hf", "--device", "cpu")
    assert len(scores) == 9
    assert (scores, texts) == (pytest.approx(expected_scores, abs=1e-3), expected_texts)


GRPO = """
import datasets, transformers, trl
class AsTheEngineHoldsThem(transformers.TrainerCallback):
    def on_step_end(self, *_, model, **__):
        for weights in model.parameters():
            weights.data = weights.data.bfloat16().float()
def reward(completions, **_):
    return [float(sum(map(str.isdigit, text))) for text in completions]
sizes = dict(max_steps=3, per_device_train_batch_size=4, num_generations=4, max_completion_length=8, learning_rate=1e-3)
settings = dict(use_cpu=True, bf16=False, logging_steps=1, report_to=[], save_strategy="no")
settings["model_init_kwargs"] = {"dtype": "float32"}
args = trl.GRPOConfig("out", use_vllm=True, vllm_mode="colocate", **sizes, **settings, **json.loads(sys.argv[1]))
data = datasets.Dataset.from_dict({"prompt": ["The year was", "It costs", "Chapter"]})
(trainer := trl.GRPOTrainer(MODEL, reward, args, train_dataset=data, callbacks=[AsTheEngineHoldsThem])).train()
steps = trainer.state.log_history[:-1]
print(json.dumps([[step["grad_norm"], step["sampling/sampling_logp_difference/max"]] for step in steps]))
"""


@pytest.mark.parametrize(
    "options", [{}, {"vllm_enable_sleep_mode": True, "top_k": 20}], ids=["plain", "sleep and mask"]
)
def test_trls_grpo_trains_with_the_engine_in_step(tmp_path, options):
    """Were the new weights or the masks not used, the engine's logprobs would be far from the trainer's."""
    gradients, differences = zip(*result_of(GRPO, json.dumps(options), cwd=tmp_path), strict=True)
    assert (len(gradients), any(gradients[:-1])) == (3, True)
    assert max(differences) < 0.05


def test_offline_outlines():
    script = """
import outlines, pydantic, typing, vllm
class City(pydantic.BaseModel):
    name: typing.Literal["Oslo", "Paris"]
    is_capital: bool
model, params = outlines.from_vllm_offline(vllm.LLM(MODEL)), vllm.SamplingParams(temperature=0, max_tokens=40)
city = City.model_validate_json(model("Describe Paris in JSON.", City, sampling_params=params))
print(json.dumps([city.name, model("Two and two?", outlines.types.Regex("[0-9]{2}"), sampling_params=params)]))
"""
    name, digits = result_of(script)
    assert (name, digits.isdigit(), len(digits)) == ("Paris", True, 2)


def test_langchains_vllm():
    script = """
from langchain_community.llms import VLLM
print(json.dumps(VLLM(model=MODEL, temperature=0, max_new_tokens=9).invoke("The capital of France is", stop=["."])))
"""
    assert result_of(script) == " Paris"
