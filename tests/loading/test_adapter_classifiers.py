"""Adapters that bring a classifier, against PEFT."""

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from spanwise import PoolingParams
from tests.support import tiny
from tests.support.adapters import save_trained
from tests.support.tiny import load, random_ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = random_ids(20)
SIZES = {"vocab_size": tiny.VOCABULARY, "hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TASKS = {
    "SEQ_CLS": (transformers.AutoModelForSequenceClassification, "classify"),
    "TOKEN_CLS": (transformers.AutoModelForTokenClassification, "token_classify"),
}
DORA = {"use_dora": True, "bias": "all", "target_modules": "all-linear"}


def save_base(folder, name, **config):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    kind(
        kind.config_class(**SIZES | {"intermediate_size": 30, "hidden_dim": 30, "initializer_range": 0.2} | config)
    ).save_pretrained(folder)


def save_classifier(base, folder, task, labels, **options):
    model = TASKS[task][0].from_pretrained(base, num_labels=labels, ignore_mismatched_sizes=True, pad_token_id=1)
    return *save_trained(
        model, folder, **{"task_type": task, "target_modules": ["query", "q_lin", "q_proj"]} | options
    ), TASKS[task][1]


def assert_equal_peft(llm, adapters):
    requests, models, tasks = zip(*adapters, strict=True)
    params = [PoolingParams(task=task, use_activation=False) for task in tasks]
    results = llm.encode([IDS] * len(tasks), pooling_params=params, lora_request=requests, use_tqdm=False)
    for result, model, own, request in zip(results, models, params, requests, strict=True):
        assert_close(result.outputs.data, model(torch.tensor([IDS])).logits[0], atol=2e-4, rtol=1e-4)
        (alone,) = llm.encode([IDS], pooling_params=own, lora_request=request, use_tqdm=False)
        assert torch.equal(alone.outputs.data, result.outputs.data)


@pytest.mark.native
@pytest.mark.parametrize(
    "name",
    [
        "BertModel",
        "BertForSequenceClassification",
        pytest.param("RobertaForMaskedLM", marks=pytest.mark.slow),
        pytest.param("DistilBertForMaskedLM", marks=pytest.mark.slow),
        "LlamaForCausalLM",
    ],
)
def test_classifiers_with_their_own_labels_share_a_batch(tmp_path, name):
    save_base(tmp_path, name)
    kinds = [("SEQ_CLS", 3, {}), ("SEQ_CLS", 2, DORA), ("TOKEN_CLS", 5, {})]
    adapters = [save_classifier(tmp_path, tmp_path / str(count), task, count, **own) for task, count, own in kinds]
    llm = load(tmp_path, skip_tokenizer_init=True)
    assert_equal_peft(llm, adapters)
    (result,) = llm.classify([IDS], lora_request=adapters[0][0], use_tqdm=False)
    assert result.outputs.probs == pytest.approx(adapters[0][1](torch.tensor([IDS])).logits[0].softmax(0), abs=1e-4)


@pytest.mark.native
def test_a_decoders_classifier_may_have_a_soft_prompt_or_a_padding_token(llm, folder, tmp_path):
    config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
    model = TASKS["SEQ_CLS"][0].from_pretrained(folder)
    prompted = save_trained(model, tmp_path / "prompt", config)
    model.resize_token_embeddings(tiny.VOCABULARY + 1, mean_resizing=False)
    padded = save_trained(model, tmp_path / "padded", task_type="SEQ_CLS", modules_to_save=["embed_tokens"])
    assert_equal_peft(llm, [(*prompted, "classify"), (*padded, "classify")])


def test_labels_come_from_a_config_beside_the_adapter(llm, folder, tmp_path):
    request, tuned, _ = save_classifier(folder, tmp_path, "SEQ_CLS", 2)
    pooler_for = llm._engine.input_processor.pooler_for
    assert pooler_for(request).model.classifier.labels == ["LABEL_0", "LABEL_1"]
    tuned.config.id2label = {0: "no", 1: "yes"}
    tuned.config.save_pretrained(tmp_path)
    assert pooler_for(request).model.classifier.labels == ["no", "yes"]
    assert pooler_for(None).model.classifier is None


def test_a_classifier_over_a_pooler_that_nobody_saved_is_refused(tmp_path):
    save_base(tmp_path, "BertForMaskedLM")
    llm = load(tmp_path, skip_tokenizer_init=True)
    request, *_ = save_classifier(tmp_path, tmp_path / "lost", "SEQ_CLS", 2, target_modules=["query"])
    with pytest.raises(ValueError, match=r"needs bert\.pooler\.dense\.weight.*modules_to_save"):
        llm.classify([IDS], lora_request=request)
    options = {"target_modules": ["query"], "modules_to_save": ["pooler"]}
    request, tuned, _ = save_classifier(tmp_path, tmp_path / "kept", "SEQ_CLS", 2, **options)
    (result,) = llm.classify([IDS], lora_request=request, use_tqdm=False)
    assert result.outputs.probs == pytest.approx(tuned(torch.tensor([IDS])).logits[0].softmax(0), abs=1e-4)


def test_pairs_are_scored_by_an_adapters_classifier(llm, folder, tmp_path):
    request, tuned, _ = save_classifier(folder, tmp_path, "SEQ_CLS", 1)
    (result,) = llm.score("The keeper", " climbed", lora_request=request, use_tqdm=False)
    expected = tuned(torch.tensor([result.prompt_token_ids])).logits.sigmoid().item()
    assert result.outputs.score == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ValueError, match="make two calls"):
        llm.score("a", ["b", "c"], lora_request=[request, None])
    three_labels, *_ = save_classifier(folder, tmp_path / "three", "SEQ_CLS", 3)
    with pytest.raises(ValueError, match="3 labels"):
        llm.score("a", ["b", "c"], lora_request=[request, three_labels])
