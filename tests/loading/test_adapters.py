"""LoRA and prompt tuning, against PEFT."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from spanwise import LoRARequest
from tests.models.test_vision import GLM, asking
from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.tiny import (
    greedy,
    load,
    prompt_scores,
    random_ids,
    reference_greedy,
    reference_scores,
    run,
    seeded,
    tokens,
    trace,
)

IDS = random_ids(40)
SETTINGS = [
    {},
    {"use_rslora": True, "r": 20},
    {"rank_pattern": {"k_proj": 1, "1.mlp.up_proj": 9}, "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 30}},
    {"target_modules": ["v_proj", "gate_proj"], "layers_to_transform": [1]},
]


@pytest.fixture(scope="module")
def adapters(reference, tmp_path_factory):
    return [save_adapter(reference, tmp_path_factory.mktemp("lora"), seed=at, **own) for at, own in enumerate(SETTINGS)]


@pytest.mark.parametrize("kernels", ["", "portable"])
def test_a_batch_of_adapters_equals_peft(folder, reference, adapters, kernels, monkeypatch):
    monkeypatch.setenv("SPANWISE_KERNELS", kernels)
    requests, models = zip(*adapters, (None, reference), strict=True)
    results = load(folder).generate([IDS] * 5, greedy(4, prompt_logprobs=0), lora_request=requests, use_tqdm=False)
    for result, request, model in zip(results, requests, models, strict=True):
        assert prompt_scores(result) == pytest.approx(reference_scores(model, IDS), abs=3e-4)
        assert tokens(result) == reference_greedy(model, IDS, 4)
        assert result.lora_request is request


@pytest.mark.native
@pytest.mark.parametrize("options", [{"dtype": "auto", "quantization": "int4"}, {"max_num_batched_tokens": 7}], ids=str)
def test_results_do_not_depend_on_the_adapters_beside(folder, adapters, options):
    requests, params = [None, *(request for request, _ in adapters)] * 2, seeded(5, logprobs=1, prompt_logprobs=1)
    together = load(folder, **options).generate([IDS] * 10, params, lora_request=requests, use_tqdm=False)
    lone = load(folder, **options, enforce_eager=True, enable_prefix_caching=False)
    assert list(map(trace, together)) == [trace(run(lone, IDS, params, lora_request=own)) for own in requests]
    assert len({str(trace(result)) for result in together}) == 5


def test_the_cache_follows_an_adapters_content_and_not_its_name(llm, reference, tmp_path):
    run(llm, IDS, greedy(1, prompt_logprobs=0))
    for seed in (1, 2):
        request, tuned = save_adapter(reference, tmp_path / "same", seed=seed)
        result = run(llm, IDS, greedy(1, prompt_logprobs=0), lora_request=request)
        assert result.num_cached_tokens == 0
        assert prompt_scores(result) == pytest.approx(reference_scores(tuned, IDS), abs=3e-4)
    twin = LoRARequest("twin", 2, shutil.copytree(tmp_path / "same", tmp_path / "twin"))
    assert run(llm, IDS, greedy(1), lora_request=twin).num_cached_tokens == 32


def test_an_adapter_in_memory_does_not_wait_for_one_being_read(llm, adapters, monkeypatch):
    store, (known, _), (new, _) = llm._engine.input_processor.adapters, *adapters[:2]
    kept, read, begun, served = store.load(known), store._read, threading.Event(), threading.Event()
    monkeypatch.setattr(store, "_read", lambda *paths: begun.set() or (served.wait(60) and read(*paths)))
    with ThreadPoolExecutor(2) as pool:
        first, second = (pool.submit(store.load, new) for _ in range(2))
        assert begun.wait(60)
        assert store.load(known) is kept
        served.set()
    assert first.result().layers.updates
    assert first.result() is second.result()


def test_pooling_takes_an_adapter(llm, adapters):
    request, tuned = adapters[0]
    expected = tuned(torch.tensor([IDS]), output_hidden_states=True).hidden_states[-1][0, -1]
    (result,) = llm.embed([IDS], lora_request=request, use_tqdm=False)
    assert result.outputs.embedding == pytest.approx((expected / expected.norm()).tolist(), abs=1e-5)


def test_an_encoder_takes_an_adapter(tmp_path):
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 30}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=tiny.VOCABULARY, **sizes)).eval()
    model.save_pretrained(tmp_path)
    request, tuned = save_adapter(model, tmp_path / "lora", target_modules=["query", "dense"])
    (result,) = load(tmp_path, skip_tokenizer_init=True).embed([IDS], lora_request=request, use_tqdm=False)
    expected = tuned(torch.tensor([IDS])).last_hidden_state[0, 0]
    assert result.outputs.embedding == pytest.approx((expected / expected.norm()).tolist(), abs=1e-5)


def test_fused_matrices_and_a_tower_equal_the_merged_checkpoint(tmp_path):
    merged, update, generator = shutil.copytree(GLM, tmp_path / "merged"), {}, torch.Generator().manual_seed(0)
    for path in merged.glob("*.safetensors"):
        tensors = {name: tensor.float() for name, tensor in load_file(path).items()}
        for name, tensor in tensors.items():
            if name.endswith(("query_key_value.weight", "dense_h_to_4h.weight", "fc2.weight")):
                down, up = (
                    torch.randn(*shape, generator=generator) / 9 for shape in ((2, tensor.shape[1]), (len(tensor), 2))
                )
                stem = "base_model.model." + name.removesuffix("weight")
                update |= {stem + "lora_A.weight": down, stem + "lora_B.weight": up}
                tensor += up @ down
        save_file(tensors, path)
    save_file(update, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    llm, params = load(GLM), greedy(1, hidden_states="last")
    base, tuned = (run(llm, asking(), params, lora_request=own) for own in (None, LoRARequest("both", 1, tmp_path)))
    expected = run(load(merged), asking(), params).outputs[0].hidden_states
    torch.testing.assert_close(tuned.outputs[0].hidden_states, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(base.outputs[0].hidden_states, expected, atol=0.01)


def test_prompt_tuning_equals_peft(llm, reference, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    request, tuned = save_adapter(reference, tmp_path, config)
    result = run(llm, IDS, greedy(3, prompt_logprobs=0), lora_request=request)
    expected = tuned(torch.tensor([IDS])).logits[0, 4:-1].log_softmax(-1)[range(40), IDS].tolist()
    assert result.prompt_token_ids == [None] * 5 + IDS
    assert prompt_scores(result)[5:] == pytest.approx(expected, abs=3e-4)
    assert tokens(result) == reference_greedy(tuned, IDS, 3)
    with pytest.raises(ValueError, match="703 tokens"):
        run(llm, random_ids(698), greedy(1), lora_request=request)
    assert len(tokens(run(llm, random_ids(698), greedy(2, truncate_prompt_tokens=-1), lora_request=request))) == 2


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"target_modules": [], "target_parameters": ["q_proj.weight"]}, "target_parameters"),
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"config": peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])}, "IA3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore")
def test_what_is_not_supported_is_refused_by_name(llm, reference, tmp_path, options, named):
    with pytest.raises(ValueError, match=named):
        run(llm, IDS, greedy(), lora_request=save_adapter(reference, tmp_path, **options)[0])


@pytest.mark.parametrize("change", [{"hidden_size": 48}, {"num_hidden_layers": 3}, {"num_hidden_layers": 1}], ids=str)
def test_an_adapter_for_another_model_is_refused(llm, tmp_path, change):
    request, _ = save_adapter(tiny.save_model(tmp_path, **change), tmp_path / "lora", target_modules=["q_proj"])
    with pytest.raises(ValueError, match=r"for (another|this) model"):
        run(llm, IDS, greedy(), lora_request=request)


def test_damaged_adapters_are_refused(llm, reference, tmp_path):
    request, _ = save_adapter(reference, tmp_path)
    config, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    for damage, named in [
        (lambda: config.write_text(json.dumps(json.loads(config.read_text()) | {"r": 5})), "has rank 4"),
        (lambda: weights.write_bytes(weights.read_bytes()[:-9]), "cut off"),
        (weights.unlink, "lacks adapter_config.json or adapter_model"),
    ]:
        damage()
        with pytest.raises(ValueError, match=named):
            run(llm, IDS, greedy(), lora_request=request)
