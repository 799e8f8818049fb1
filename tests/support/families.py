"""Tiny random checkpoints of any architecture in Transformers, and the one comparison that each must pass."""

import json
import math

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.kernels.selection import select_kernels
from spanwise.layers.weights import Weights
from spanwise.lora.request import LoRARequest
from spanwise.models.registry import family_of
from tests.support import tiny
from tests.support.tiny import greedy, load, prompt_scores, random_ids, run, tokens

IDS = random_ids(37)
WINDOW = 11
SIZES = tiny.CONFIG | {"hidden_size": 96, "initializer_range": 0.1, "pad_token_id": 0}


def save(folder, model_type, auto=transformers.AutoModelForCausalLM, original_format=True, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **config if "text_config" in config else SIZES | config)
    model = auto.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms and biases
            parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder, save_original_format=original_format)
    return model


def edit_config(folder, *removed, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in removed} | changes))


def start(folder, **options):
    """Its steps are shorter than the prompt."""
    return load(folder, **{"skip_tokenizer_init": True, "max_num_batched_tokens": 16} | options)


def scores(llm, **options):
    return prompt_scores(run(llm, IDS, greedy(0, prompt_logprobs=0), **options))


def assert_equals_reference(llm, model, tolerance=5e-4):
    """From ids and from embeddings, side by side in chunks, then decoding: scores, tokens and every layer's states."""
    layers = list(range(model.config.get_text_config().num_hidden_layers + 1))
    params = greedy(4, prompt_logprobs=0, logprobs=0, hidden_states="all", hidden_layers=layers)
    rows = model.get_input_embeddings()(torch.tensor(IDS))
    results = llm.generate([{"prompt_token_ids": IDS}, {"prompt_embeds": rows}], params, use_tqdm=False)
    ids = IDS + tokens(results[0])
    expected = model(torch.tensor([ids[:-1]]), output_hidden_states=True, use_cache=False)
    logprobs = expected.logits[0].log_softmax(1)
    chosen = logprobs[range(len(ids) - 1), ids[1:]].tolist()
    assert prompt_scores(results[0])[1:] == pytest.approx(chosen[: len(IDS) - 1], abs=tolerance)
    for result in results:
        (output,) = result.outputs
        assert output.token_ids == logprobs[len(IDS) - 1 :].argmax(1).tolist()
        assert output.cumulative_logprob == pytest.approx(sum(chosen[len(IDS) - 1 :]), abs=tolerance)
        assert_close(output.hidden_states, torch.cat(expected.hidden_states), atol=tolerance, rtol=tolerance)


def assert_takes_an_adapter(llm, model, folder, targets="all-linear"):
    """Beside a request without it. The reference is left tuned."""
    plain = tiny.reference_scores(model, IDS)
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    tuned = peft.get_peft_model(model, config).eval().requires_grad_(False)
    tuned.save_pretrained(folder / "adapter")
    expected = tiny.reference_scores(tuned, IDS)
    assert expected != pytest.approx(plain, abs=0.02)
    adapters = [LoRARequest("tuned", 1, str(folder / "adapter")), None]
    prompts = [{"prompt_token_ids": IDS}] * 2
    results = llm.generate(prompts, greedy(0, prompt_logprobs=0), lora_request=adapters, use_tqdm=False)
    for result, own in zip(results, (expected, plain), strict=True):
        assert prompt_scores(result) == pytest.approx(own, abs=5e-4)


def assert_int8_stays_close(folder, model, **options):
    """The median, because rounding may send a row to another expert."""
    found, expected = scores(start(folder, quantization="int8", **options)), tiny.reference_scores(model, IDS)
    assert 1e-4 < (torch.tensor(found[1:]) - torch.tensor(expected[1:])).abs().median() < 0.05


def assert_is_split(folder, model, size=2):
    """Under the `on_threads` fixture."""
    with start(folder, tensor_parallel_size=size) as llm:
        assert_equals_reference(llm, model)


def parameter_counts(model_type, auto=transformers.AutoModelForCausalLM, **config):
    """Of a model of any size, built without weights: the tensors that its family asks for, and Transformers' own."""
    config = transformers.AutoConfig.for_model(model_type, **config)
    with torch.device("meta"):
        model = auto.from_config(config)
    saved = config.to_dict() | {"architectures": [type(model).__name__], "preprocessor_config": {}}
    weights = Weights(select_kernels(True, "cpu"), Shapes(model))
    family_of(saved, "spanwise")(saved, weights)
    return sum(map(math.prod, weights.registry.shapes.values())), model.num_parameters()


class Shapes:
    """A checkpoint with a model's names and shapes, and zeros that take no memory."""

    def __init__(self, model):
        self._shapes = {
            name: tuple(tensor.shape) for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }

    def __contains__(self, name):
        return name in self._shapes

    def find(self, name, shape):
        assert self._shapes[name] == shape, name
        return LazyTensor.of(np.broadcast_to(np.float32(0), shape))
