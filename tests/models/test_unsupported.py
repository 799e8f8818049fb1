"""What a model that does not run is told. None of these checkpoints has weights."""

import contextlib
import json
import sys

import pytest
import transformers
from transformers.models.auto import modeling_auto

from spanwise import LLM
from spanwise.core.errors import CheckpointError
from spanwise.models import registry
from spanwise.models.fallback.model import Fallback

KINDS = {
    "ViTForImageClassification": ("vit", "an image model"),
    "WhisperForConditionalGeneration": ("whisper", "a speech or audio model"),
    "T5ForConditionalGeneration": ("t5", "an encoder-decoder model"),
    "T5EncoderModel": ("t5", "a text encoder"),
    "Qwen2_5_VLForConditionalGeneration": ("qwen2_5_vl", "a vision-language model"),
    "CLIPModel": ("clip", "an image and text embedding model"),
    "MambaForCausalLM": ("mamba", "a language model with state-space or recurrent layers"),
    "DebertaV2ForSequenceClassification": ("deberta-v2", "a text encoder"),
    "ElectraModel": ("electra", "a text encoder"),
    "LlamaForQuestionAnswering": ("llama", "a model with a head for question answering"),
}
PUBLISHED = {
    "google/vit-base-patch16-224": "an image model",
    "facebook/dinov2-small": "an image model",
    "microsoft/resnet-50": "an image model",
    "timm/resnet18.a1_in1k": "an image model of timm's",
    "openai/whisper-tiny": "a speech or audio model",
    "facebook/wav2vec2-base-960h": "a speech or audio model",
    "google-t5/t5-small": "an encoder-decoder model",
    "distilbert/distilbert-base-cased-distilled-squad": "a text encoder with a head for question answering",
}


def refusal(folder, config, file="config.json", **options):
    (folder / file).write_text(json.dumps(config))
    with pytest.raises(CheckpointError) as raised:
        LLM(folder, **options)
    return str(raised.value)


def config_of(model_type, name):
    return transformers.AutoConfig.for_model(model_type).to_dict() | {"architectures": [name]}


@pytest.mark.parametrize("name", KINDS)
def test_it_is_told_what_it_is_and_what_runs(tmp_path, monkeypatch, name):
    model_type, kind = KINDS[name]
    config = config_of(model_type, name)
    for is_installed in (True, False):
        if not is_installed:
            monkeypatch.setitem(sys.modules, "transformers", None)
        for implementation in ("auto", "spanwise", "vllm", "transformers"):
            message = refusal(tmp_path, config, model_impl=implementation)
            assert f"{name!r}" in message
            assert f" is {kind}" in message
            assert message.endswith(registry.what_runs())
            assert "pip install" not in message  # it would not help


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models(tmp_path, name):
    with pytest.raises(CheckpointError, match=f" is {PUBLISHED[name]}, which is not supported"):
        LLM(name, download_dir=str(tmp_path))
    assert {path.suffix for path in tmp_path.glob("*/snapshots/*/*")} == {".json"}


def test_the_list_follows_the_registry(monkeypatch):
    monkeypatch.setitem(registry.ENCODERS, "Newest", "encoders.newest:Newest")
    listed = registry.what_runs()
    assert all(name in listed for name in ("Llama", "Qwen3.5", "SmolVLM", "ModernBert", "Prithvi", "Newest"))
    assert len(listed) < 600


def test_other_libraries_layouts(tmp_path):
    pipeline = {"_class_name": "StableDiffusionPipeline", "_diffusers_version": "0.30.0"}
    assert "'StableDiffusionPipeline' is a diffusion model" in refusal(tmp_path, pipeline, "model_index.json")
    assert "is an image model" in refusal(tmp_path, {"architecture": "resnet18", "pretrained_cfg": {}})
    assert "gpt-oss in OpenAI's own layout" in refusal(tmp_path, {"experts_per_token": 4, "rope_ntk_alpha": 1})
    assert "neither architectures nor a model_type" in refusal(tmp_path, {"dim": 4096})


@pytest.mark.parametrize("implementation", ["auto", "spanwise"])
def test_an_architecture_with_code_of_its_own(tmp_path, implementation):
    config = {"architectures": ["OwnForCausalLM"], "auto_map": {"AutoModelForCausalLM": "own.Model"}}
    message = refusal(tmp_path, config, model_impl=implementation, trust_remote_code=True)
    assert "never run" in message
    assert message.endswith(registry.what_runs())


def test_a_native_family_is_told_how_it_runs(tmp_path):
    bare = config_of("distilbert", "DistilBertModel")
    assert "leave model_impl out" in refusal(tmp_path, bare, model_impl="transformers")
    answering = config_of("distilbert", "DistilBertForQuestionAnswering")
    assert '{"architectures": ["DistilBertModel"]}' in refusal(tmp_path, answering)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_bare_decoder_that_the_fallback_takes_reaches_it():
    decoders, names, taken = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_MAPPING_NAMES, []
    for model_type in (decoders.keys() & names.keys()) - modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys():
        with contextlib.suppress(Exception):  # it has no default config, or the fallback refuses it
            Fallback.shape(config := config_of(model_type, names[model_type]))
            taken.append(config)
    assert len(taken) > 80
    assert {registry.family_of(config, "transformers") for config in taken} == {Fallback}
