"""Checkpoints as they are published: which matrices they store, in which files, and what lies beside them."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub import constants, file_download
from safetensors.torch import load_file, save_file

from spanwise.core.errors import CheckpointError
from tests.support import tiny
from tests.support.adapters import save_trained
from tests.support.families import IDS, edit_config, save, scores, start
from tests.support.hub import REPOSITORY, files_of, serving_files
from tests.support.tiny import greedy, load, reference_scores, run

LFM2 = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}
FAMILIES = {"qwen3": {"head_dim": 16}, "gpt2": {}, "lfm2": LFM2, "gemma3_text": {"head_dim": 16}, "granite": {}}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_files({}, tmp_path / "cache", monkeypatch) as server:
        yield server


def edit_tensors(folder, edit):
    tensors = edit(load_file(folder / "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_tied_weights_may_be_stored_only_as_the_head(tmp_path, family):
    model = save(tmp_path, family, tie_word_embeddings=True, **FAMILIES[family])
    is_table = ("embed_tokens.weight", "wte.weight")
    edit_tensors(
        tmp_path, lambda own: {"lm_head.weight" if name.endswith(is_table) else name: own[name] for name in own}
    )
    llm = start(tmp_path)
    assert scores(llm) == pytest.approx(reference_scores(model, IDS), abs=5e-4)
    if family in ("qwen3", "gpt2"):  # PEFT saves the whole table beside its LoRA, to be compared with the stored one
        request, tuned = save_trained(model, tmp_path / "adapter", target_modules=["embed_tokens", "wte"])
        result = run(llm, IDS, greedy(1, prompt_logprobs=0), lora_request=request)
        assert tiny.prompt_scores(result) == pytest.approx(reference_scores(tuned, IDS), abs=5e-4)


@pytest.mark.parametrize("family", ["qwen3", "granite"])
@pytest.mark.parametrize("differs", [False, True])
def test_tied_weights_that_are_stored_twice_are_untied_if_they_differ(tmp_path, caplog, family, differs):
    save(tmp_path, family, tie_word_embeddings=True, **FAMILIES[family])
    change = torch.zeros(tiny.VOCABULARY, 1).index_fill(0, torch.tensor(IDS[-1]), differs)
    edit_tensors(tmp_path, lambda own: own | {"lm_head.weight": own["model.embed_tokens.weight"] * (1 + change)})
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    assert scores(start(tmp_path)) == pytest.approx(reference_scores(reference, IDS), abs=5e-4)
    assert ("each is used as it is stored" in caplog.text) == differs


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "granite"])
def test_an_untied_model_with_no_head_embeds(tmp_path, family):
    body = save(tmp_path, family, tie_word_embeddings=False, **FAMILIES[family]).base_model
    edit_tensors(tmp_path, lambda _: body.state_dict())
    llm, expected = start(tmp_path), body(torch.tensor([IDS])).last_hidden_state[0, -1]
    assert llm.embed([IDS])[0].outputs.embedding == pytest.approx((expected / expected.norm()).tolist(), abs=1e-4)
    with pytest.raises(ValueError, match="cannot generate"):
        run(llm, IDS, greedy(1))


def shard(folder, *names):
    """Each shard also holds zeros under the names of the others' tensors."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {tensor: names[at % len(names)] for at, tensor in enumerate(tensors)}
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        save_file({key: tensors[key] * (places[key] == name) for key in tensors}, folder / name)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


def test_the_index_says_where_each_tensor_is(copy, hub, reference):
    shard(copy, "model-1.safetensors", "extra[1].safetensors", "parts/head.safetensors")
    hub.files = files_of(copy) | {"model-unused.safetensors": b""}
    for model in (copy, REPOSITORY):
        assert scores(start(model)) == pytest.approx(reference_scores(reference, IDS), abs=5e-4)
    assert not any("unused" in path for path in hub.requests)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_shard_outside_the_folder_is_refused(copy, absolute):
    shard(copy, str(copy.parent / "outside.safetensors") if absolute else "../outside.safetensors")
    with pytest.raises(CheckpointError, match="outside the folder"):
        start(copy)


def test_the_config_may_name_the_weights(copy, reference):
    shutil.copy(copy / "model.safetensors", copy / "chosen.safetensors")
    edit_tensors(copy, lambda own: {name: own[name] * 0 for name in own})
    edit_config(copy, transformers_weights="chosen.safetensors")
    assert scores(start(copy)) == pytest.approx(reference_scores(reference, IDS), abs=5e-4)


def test_side_files_come_from_the_hub_and_a_cache_without_them_loads_offline(copy, hub, monkeypatch, caplog):
    hub.files = files_of(copy) | {"additional_chat_templates/tool_use.jinja": b"tools"}
    tokenizer = load(REPOSITORY).get_tokenizer()
    assert tokenizer.chat_template == {"default": tiny.TEMPLATE, "tool_use": "tools"}
    shutil.rmtree(f"{tokenizer.name_or_path}/additional_chat_templates")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for blob in (copy.parent / "cache").glob("*/blobs/*"):
        if blob.read_bytes() == b"tools":
            blob.unlink()
    assert load(REPOSITORY).get_tokenizer().chat_template == tiny.TEMPLATE
    assert "without ['additional_chat_templates/tool_use.jinja']" in caplog.text


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_download_that_keeps_being_cut_is_explained(folder, hub, monkeypatch, name):
    monkeypatch.setattr(file_download, "time", SimpleNamespace(**vars(file_download.time) | {"sleep": lambda _: None}))
    hub.files, hub.cut_off = files_of(folder), (f"/{name}",)
    with pytest.raises(CheckpointError, match=f"download of '{REPOSITORY}' .* was cut off"):
        start(REPOSITORY)
    hub.cut_off = ()
    assert len(scores(start(REPOSITORY))) == len(IDS)


def test_an_adapter_named_as_the_model_says_what_to_do(copy, hub, caplog):
    (copy / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "owner/base"}))
    save_file({}, copy / "adapter_model.safetensors")
    start(copy)
    assert "is not applied unless you pass lora_request" in caplog.text
    for name in ("model.safetensors", "config.json"):
        (copy / name).unlink()
        with pytest.raises(CheckpointError, match=r"PEFT adapter.* LLM\('owner/base'\).*--lora-modules"):
            start(copy)
    hub.files = files_of(copy)
    with pytest.raises(CheckpointError, match=f"--lora-modules tuned={REPOSITORY}"):
        start(REPOSITORY)


def test_generation_settings_that_are_not_applied_are_named_once(copy, caplog):
    saved = {"do_sample": False, "suppress_tokens": [5], "no_repeat_ngram_size": 3, "num_beams": 1, "top_k": 4}
    (copy / "generation_config.json").write_text(json.dumps(saved | {"bad_words_ids": [], "use_cache": True}))
    start(copy, generation_config="vllm")
    assert start(copy).get_default_sampling_params().top_k == 4
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert warning.endswith(": do_sample (use temperature=0), suppress_tokens (use logit_bias), no_repeat_ngram_size.")
    start(copy, override_generation_config={"temperature": "n/a"})
    assert f"generation_config.json of {copy}, temperature must be" in caplog.text
    with pytest.raises(CheckpointError, match="eos_token_id"):
        start(copy, override_generation_config={"eos_token_id": "</s>"})
