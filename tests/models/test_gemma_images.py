"""Gemma 3's and Gemma 4's images against Transformers, from their pixels on."""

import functools
import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.models.gemma4 import modeling_gemma4

from spanwise.models.registry import family_of
from spanwise.models.vision import strips
from tests.models.test_vision import saved, url_part
from tests.support import families, gemma, serving
from tests.support.adapters import save_adapter
from tests.support.image_matrix import CONDITIONS, ImageMatrix, noise
from tests.support.tiny import greedy, load, run, tokens, trace

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
WIDE, TALL, SQUARE = noise(90, 37), noise(33, 150, 1), noise(50, 50, 2)
BYTES = torch.arange(3, 259)  # Transformers would take a generated image token for an image's position
STATES = greedy(3, logprobs=0, hidden_states="all", allowed_token_ids=BYTES.tolist())
PANS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}


class Checkpoint:
    def __init__(self, folder, size, **options):
        self.folder, self.size = folder, size
        self.model, self.tokenizer = gemma.save_with_images(folder, size, **options)
        self.mark = self.tokenizer.boi_token if size == "gemma3" else self.tokenizer.image_token

    def start(self, **options):
        """Its steps are shorter than an image, and so is its window."""
        return load(self.folder, **{"max_num_batched_tokens": 16} | options)

    def prompt(self, images, **options):
        text = "Look:\n" + "\n\nand".join([self.mark] * len(images)) + "\nWhat?"
        return {"prompt": text, "multi_modal_data": {"image": images}, "mm_processor_kwargs": options}

    def inputs(self, text, images, **options):
        """What Transformers' processor gives."""
        if self.size == "gemma3":
            pixels = transformers.Gemma3ImageProcessorPil.from_pretrained(self.folder)
            processor = transformers.Gemma3Processor(pixels, self.tokenizer, image_seq_length=25)
            return dict(processor(text=text, images=[images], return_tensors="pt", **options))
        # Gemma 4's whole processor needs torchvision. So does the unified one, whose merged patches are larger patches.
        sizes = {"patch_size": 6, "pooling_kernel_size": 1} if self.size == "12B" else {"patch_size": 2}
        pixels = transformers.Gemma4ImageProcessorPil(**sizes | {"max_soft_tokens": 70} | options)
        inputs, (first, *rest) = dict(pixels(images, return_tensors="pt")), text.split(self.mark)
        counts = inputs.pop("num_soft_tokens_per_image")
        text = first + "".join(f"<|image>{self.mark * n}<image|>{own}" for n, own in zip(counts, rest, strict=True))
        ids = self.tokenizer(text, return_tensors="pt").input_ids
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == self.tokenizer.image_token_id).long()}

    def assert_equal(self, result, inputs, model=None):
        ids, said = inputs["input_ids"][0].tolist(), tokens(result)
        assert result.prompt_token_ids == [None if own == self.tokenizer.image_token_id else own for own in ids]
        inputs = {name: own for name, own in inputs.items() if name != "attention_mask"}
        inputs["input_ids"] = torch.tensor([ids + said[:-1]])
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(said) - 1))
        if self.size == "12B":  # its own forward leaves out the masks that it has for generation
            blocks = modeling_gemma4.get_block_sequence_ids_for_mask(inputs["mm_token_type_ids"], "cpu")
            given = self.model.config.text_config, torch.empty(*blocks.shape, 0), None, None, None, blocks
            inputs["attention_mask"] = modeling_gemma4.create_masks_for_vision_model(*given)
        expected = (model or self.model)(**inputs, output_hidden_states=True, use_cache=False)
        assert_close(result.outputs[0].hidden_states, expected.hidden_states[-1][0], atol=5e-4, rtol=5e-4)
        assert said == BYTES[expected.logits[0, len(ids) - 1 :, BYTES].argmax(1)].tolist()

    def check(self, llm, images, model=None, lora_request=None, **options):
        prompt = self.prompt(images, **options)
        result = run(llm, prompt, STATES, lora_request=lora_request)
        self.assert_equal(result, self.inputs(prompt["prompt"], images, **options), model)
        return result


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda size: Checkpoint(tmp_path_factory.mktemp("gemma"), size))


@pytest.mark.parametrize("size", ["gemma3", "E2B", "26B", "12B"])
def test_two_images_equal_the_reference(checkpoint, size):
    own = checkpoint(size)
    own.check(own.start(), [WIDE, TALL])


@pytest.mark.parametrize(
    ("size", "images", "options"),
    [
        ("gemma3", [WIDE, SQUARE, TALL], PANS),
        slow("gemma3", [TALL], PANS | {"pan_and_scan_max_num_crops": 1}),
        slow("gemma3", [TALL, WIDE], PANS | {"pan_and_scan_min_crop_size": 35}),
        slow("gemma3", [TALL, WIDE], PANS | {"pan_and_scan_min_ratio_to_activate": 3.0}),
        ("26B", [noise(900, 3)], {"max_soft_tokens": 140}),
        slow("E2B", [noise(2, 900), noise(1, 1)], {"max_soft_tokens": 280}),
        slow("12B", [noise(1000, 700)], {"max_soft_tokens": 560}),
    ],
)
def test_the_processors_options(checkpoint, size, images, options):
    own = checkpoint(size)
    own.check(own.start(), images, **options)


@pytest.mark.native
@pytest.mark.parametrize("size", [slow("gemma3"), "E2B"])
def test_strips_change_no_bit(checkpoint, monkeypatch, size):
    prompt = (own := checkpoint(size)).prompt([WIDE])
    whole = trace(run(own.start(), prompt, STATES))
    monkeypatch.setattr(strips, "MAX_ROWS", 37)
    assert trace(run(own.start(), prompt, STATES)) == whole


@pytest.mark.parametrize("size", ["gemma3", slow("12B")])
def test_the_layout_that_transformers_has_in_memory(tmp_path, size):
    own = Checkpoint(tmp_path, size, original_format=False)
    own.check(own.start(), [WIDE])


@pytest.mark.parametrize("size", ["gemma3", slow("E2B"), slow("26B"), slow("12B")])
def test_an_adapter_of_the_tower_and_the_text_model(checkpoint, tmp_path, size):
    own = checkpoint(size)
    request, tuned = save_adapter(own.model, tmp_path, lora_alpha=2)
    own.check(llm := own.start(), [WIDE], tuned, request)
    own.check(llm, [WIDE])
    assert families.scores(own.start(limit_mm_per_prompt={"image": 0}), lora_request=request) == families.scores(
        llm, lora_request=request
    )


@pytest.mark.slow
@pytest.mark.parametrize("size", ["gemma3", "E2B", "26B", "12B"])
def test_ranks_and_quantisation(checkpoint, on_threads, size):
    own = checkpoint(size)
    with own.start(tensor_parallel_size=2) as llm:
        exact = own.check(llm, [WIDE, TALL]).outputs[0].hidden_states[:-2]
    for quantization, most in ("int8", 0.05), ("int4", 0.5):
        (output,) = run(own.start(quantization=quantization), own.prompt([WIDE, TALL]), STATES).outputs
        assert 1e-4 < (output.hidden_states[:-2] - exact).abs().median() < most


@pytest.fixture(scope="module")
def matrix(checkpoint):
    """Gemma 4's least budget is 70 positions, of which an image that is 36 times as wide as it is high takes 50."""
    return functools.cache(lambda size: ImageMatrix(checkpoint(size).folder, noise(180, 5), list(range(10, 70))))


@pytest.mark.native
@pytest.mark.parametrize(
    ("size", "condition"),
    [
        (size, name) if (size, name) == ("gemma3", "preempted") else slow(size, name)
        for size in ("gemma3", "E2B", "26B")
        for name in CONDITIONS
    ],
)
def test_no_bit_changes(matrix, size, condition):
    matrix(size).check(condition)


@pytest.mark.parametrize("size", ["gemma3", slow("E2B")])
def test_image_embeds(checkpoint, size):
    llm = (own := checkpoint(size)).start()
    prompt = own.prompt([WIDE, TALL])
    inputs = own.inputs(prompt["prompt"], [WIDE, TALL])
    pixels = [inputs[name] for name in ("pixel_values", "image_position_ids") if name in inputs]
    rows = own.model.model.get_image_features(*pixels).pooler_output
    own.assert_equal(run(llm, prompt | {"multi_modal_data": {"image": rows}}, STATES), inputs)


def test_an_images_rows_take_the_pad_id_even_if_they_are_a_tokens(checkpoint):
    llm = (own := checkpoint("E2B")).start()
    text, rows = own.prompt([None])["prompt"], llm.embed_tokens([7, 8, 9])
    ids = own.tokenizer(text.replace(own.mark, f"<|image>{own.mark * 3}<image|>"), return_tensors="pt").input_ids
    features = {"image": transformers.modeling_outputs.BaseModelOutputWithPooling(pooler_output=[rows])}
    own.assert_equal(run(llm, own.prompt([rows]), STATES), {"input_ids": ids, "mm_encoder_outputs": features})


@pytest.mark.parametrize("size", ["gemma3", slow("26B")])
def test_a_chat(checkpoint, size):
    own = checkpoint(size)
    (result,) = own.start().chat([{"role": "user", "content": [url_part(saved(WIDE)), "\nWhat?"]}], STATES)
    own.assert_equal(result, own.inputs(f"user\n{own.mark}\nWhat?\nmodel", [WIDE]))


@pytest.mark.slow
@pytest.mark.parametrize("size", ["gemma3", "E2B"])
def test_the_server(checkpoint, size):
    own = checkpoint(size)
    messages = [{"role": "user", "content": [url_part(saved(WIDE)), {"type": "text", "text": "What?"}]}]
    (result,) = own.start().chat(messages, greedy(4, logprobs=0))
    with serving.serve(own.folder, "--kv-cache-memory-bytes", 8 << 20) as server:
        reply = server.post("/v1/chat/completions", messages=messages, max_tokens=4, temperature=0, logprobs=True)
        for kind in "input_audio", "audio_url", "video_url":
            refusal = server.send("/v1/chat/completions", messages=[{"role": "user", "content": [{"type": kind}]}])
            assert (refusal.status_code, kind in refusal.text) == (400, True)
    scores = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    assert sum(scores) == pytest.approx(result.outputs[0].cumulative_logprob, abs=1e-5)


@pytest.mark.parametrize("size", ["gemma3", slow("E2B")])
def test_a_checkpoint_without_its_towers_tensors_reads_text(tmp_path, caplog, size):
    own, path = Checkpoint(tmp_path, size), tmp_path / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if "language_model" in name}, path)
    with caplog.at_level(logging.INFO):
        families.assert_equals_reference(llm := families.start(tmp_path), own.model)
    assert "images are not taken" in caplog.text
    with pytest.raises(ValueError, match="takes no image"):
        run(llm, own.prompt([WIDE]), STATES)
    assert family_of(config := json.loads((tmp_path / "config.json").read_text())).shape(config).kv_dtype == "bfloat16"


@pytest.mark.parametrize(
    ("size", "prompt", "named"),
    [
        ("E2B", {"multi_modal_data": {"audio": ([0.0], 16000)}}, "audio"),
        ("E2B", {"multi_modal_data": {"video": [WIDE]}}, "video"),
        ("E2B", {"mm_processor_kwargs": {"max_soft_tokens": 100}}, "max_soft_tokens"),
        ("E2B", {"mm_processor_kwargs": {"do_pan_and_scan": True}}, "do_pan_and_scan"),
        ("gemma3", {"mm_processor_kwargs": {"pan_and_scan_max_num_crops": 0}}, "pan_and_scan_max_num_crops"),
    ],
)
def test_a_prompt_is_refused_by_name(checkpoint, size, prompt, named):
    with pytest.raises(ValueError, match=named):
        run(checkpoint(size).start(), checkpoint(size).prompt([WIDE]) | prompt, STATES)


@pytest.mark.parametrize(
    ("size", "change", "named"),
    [
        ("gemma3", {"mm_tokens_per_image": 9}, "mm_tokens_per_image"),
        ("gemma3", {"preprocessor_config": {"do_normalize": False}}, "do_normalize"),
        ("E2B", {"preprocessor_config": {"patch_size": 16}}, "patch_size"),
        ("E2B", {"vision_config": {"rope_parameters": {"rope_type": "yarn"}}}, "rope_type"),
        slow("12B", {"vision_config": {"model_patch_size": 40}}, "model_patch_size"),
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(checkpoint, size, change, named):
    with pytest.raises(ValueError, match=named):
        checkpoint(size).start(hf_overrides=change)
