"""Qwen3-VL and Qwen3.5's tower against Transformers, and their images under every feature."""

import asyncio
import base64
import io
import json
import shutil
import tracemalloc

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from spanwise.engine.preparer import Preparer
from spanwise.loading.model_config import read_config
from spanwise.lora.request import LoRARequest
from spanwise.models.vision import strips
from spanwise.models.vision.qwen_vl import QwenVisionConfig
from spanwise.options import EngineArgs
from spanwise.utils import machine, preparation
from spanwise.utils.budget import Budget
from tests.kernels.test_device import any_gpu, gpu  # noqa: F401  (fixtures)
from tests.models.test_vision import saved, url_part
from tests.support import families, qwen_vl, serving
from tests.support.image_matrix import CONDITIONS, ImageMatrix, noise
from tests.support.qwen_vl import FAMILIES, PLACEHOLDER, reference_inputs
from tests.support.tiny import greedy, load, run, trace

slow = pytest.mark.slow
TEXT = f"The keeper{PLACEHOLDER} climbed the stairs{PLACEHOLDER} each night and wrote"
IMAGES = [noise(61, 28), noise(20, 43)]
ASKING = {"prompt": TEXT, "multi_modal_data": {"image": IMAGES}}
PLAIN = 320  # the tokens before the markers, which Transformers could not take back as input
LAYERS = greedy(
    4, allowed_token_ids=range(PLAIN), logprobs=0, prompt_logprobs=0, hidden_states="all", hidden_layers=[0, 1, 2, 3]
)


def only_fast(names, *fast):
    return [pytest.param(name, marks=[] if name in fast else slow) for name in names]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Gives a family's folder and its model in Transformers."""
    made = {}

    def checkpoint(family):
        if family not in made:
            made[family] = (folder := tmp_path_factory.mktemp(family)), qwen_vl.save(folder, family)
        return made[family]

    return checkpoint


@pytest.fixture(scope="module")
def vl(checkpoints):
    return load(checkpoints("qwen3_vl")[0], max_num_batched_tokens=16)


def assert_equals_reference(result, model, text=TEXT, images=IMAGES, special=True, **options):
    """For a result of `LAYERS`: its ids, its scores and tokens, and every layer's states."""
    (output,), pad = result.outputs, model.config.image_token_id
    inputs = reference_inputs(
        model, model.tokenizer.encode(text, add_special_tokens=special) + output.token_ids[:-1], images, **options
    )
    ids, length = inputs["input_ids"][0].tolist(), len(result.prompt_token_ids)
    assert [pad if token is None else token for token in result.prompt_token_ids] == ids[:length]
    expected = model(**inputs, output_hidden_states=True, use_cache=False)
    assert_close(output.hidden_states, torch.cat(expected.hidden_states), atol=5e-4, rtol=5e-4)
    logprobs = expected.logits[0].log_softmax(1)
    assert output.token_ids == logprobs[length - 1 :, :PLAIN].argmax(1).tolist()
    last = ids[length - 1]
    assert result.prompt_logprobs[-1][last].logprob == pytest.approx(float(logprobs[length - 2, last]), abs=5e-4)


@pytest.mark.parametrize("family", only_fast(FAMILIES, "qwen3_vl", "qwen3_5"))
def test_each_equals_the_reference(checkpoints, on_threads, family):
    folder, model = checkpoints(family)
    assert_equals_reference(run(llm := load(folder, max_num_batched_tokens=16), ASKING, LAYERS), model)
    with load(folder, tensor_parallel_size=2) as split:
        assert_equals_reference(run(split, ASKING, LAYERS), model)
    exact, rounded = (
        run(own, ASKING, LAYERS).outputs[0].hidden_states[0] for own in (llm, load(folder, quantization="int8"))
    )
    assert 1e-4 < (exact - rounded)[5:30].abs().median() < 0.05  # the tower's own rows


@pytest.mark.parametrize("family", only_fast(["qwen3_vl", "qwen3_5_moe"], "qwen3_vl"))
def test_text_alone_equals_the_reference_with_the_tower_and_without(checkpoints, tmp_path, family):
    folder, model = checkpoints(family)
    assert model.config.image_token_id not in families.IDS
    families.assert_equals_reference(families.start(folder), model)
    qwen_vl.edit_tensors(
        stripped := shutil.copytree(folder, tmp_path / "text"), lambda n, t: None if "visual" in n else t
    )
    for llm, named in (
        (load(stripped), "saved without the vision tower"),
        (load(folder, limit_mm_per_prompt={"image": 0}), "allows 0"),
    ):
        assert llm._engine.runner.loaded.model.tower is None
        families.assert_equals_reference(llm, model)
        with pytest.raises(ValueError, match=named):
            llm.generate(ASKING)


@slow
@pytest.mark.usefixtures("any_gpu")
def test_on_a_gpu(checkpoints):
    folder, model = checkpoints("qwen3_vl")
    llm = load(folder)
    assert llm._engine.runner.loaded.kernels.on_gpu
    assert_equals_reference(run(llm, ASKING, LAYERS), model)


@slow
def test_the_published_form_of_a_mixture(tmp_path):
    model = qwen_vl.save(tmp_path, "qwen3_vl_moe")
    qwen_vl.edit_tensors(tmp_path, lambda name, tensor: tensor.mT if ".experts." in name else tensor)
    config = json.loads((tmp_path / "config.json").read_text())
    text, vision = config["text_config"], config["vision_config"]
    text["rope_scaling"], text["num_experts"] = text.pop("rope_parameters"), text.pop("num_local_experts")
    text["rope_theta"], text["norm_topk_prob"] = text["rope_scaling"].pop("rope_theta"), True
    del vision["rope_parameters"]
    families.edit_config(tmp_path, **config)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": qwen_vl.PROCESSOR}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": 0}))  # the other file wins
    assert_equals_reference(run(load(tmp_path), ASKING, LAYERS), model)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((1, 1), {}),
        ((900, 5), {}),
        ((1001, 750), {}),
        ((36, 20), {"min_pixels": 2000}),
        ((90, 70), {"max_pixels": 200}),
        ((90, 70), {"size": {"shortest_edge": 64, "longest_edge": 1000}}),
        ((8, 16), {"do_resize": False}),
    ],
    ids=str,
)
def test_images_of_any_shape(checkpoints, vl, size, options):
    text, images = f"{PLACEHOLDER}The stairs", [noise(*size)]
    result = run(vl, {"prompt": text, "multi_modal_data": {"image": images}, "mm_processor_kwargs": options}, LAYERS)
    assert_equals_reference(result, checkpoints("qwen3_vl")[1], text, images, **options)


def test_a_tower_that_was_saved_under_the_text_model(checkpoints, tmp_path):
    folder, model = checkpoints("qwen3_vl")
    path = shutil.copytree(folder, tmp_path / "moved") / "model.safetensors"
    save_file({name.replace(".visual", ".language_model.visual"): own for name, own in load_file(path).items()}, path)
    assert_equals_reference(run(load(path.parent), ASKING, LAYERS), model)


def test_a_conversation_or_token_ids_may_quote_the_placeholder(checkpoints, vl):
    encode, messages = checkpoints("qwen3_vl")[1].tokenizer.encode, [{"role": "user", "content": PLACEHOLDER}]
    ids = encode(f"<|im_start|>user\n{PLACEHOLDER}<|im_end|>\n<|im_start|>assistant\n", add_special_tokens=False)
    assert vl.chat(messages, greedy(1), use_tqdm=False)[0].prompt_token_ids == ids
    assert run(vl, ids, greedy(1)).prompt_token_ids == ids
    with pytest.raises(ValueError, match=r"1 placeholders .* for 0 images"):
        run(vl, PLACEHOLDER, greedy(1))


@pytest.mark.parametrize(
    "overrides",
    [
        {"text_config": {"rope_parameters": {"rope_theta": 7.0}}},
        {"rope_parameters": {"rope_theta": 7.0}},
        lambda config: config.update({"rope_parameters": {"rope_theta": 7.0}}),
    ],
    ids=["nested", "outer", "function"],
)
def test_overrides_reach_the_text_model(checkpoints, overrides):
    folder, _ = checkpoints("qwen3_vl")
    expected = json.loads((folder / "config.json").read_text())["text_config"]
    expected["rope_parameters"]["rope_theta"] = 7.0
    config = read_config(folder, EngineArgs(str(folder), hf_overrides=overrides))
    assert config["text_config"] == expected
    as_a_rank = read_config(folder, EngineArgs(str(folder), hf_overrides=config))
    assert as_a_rank["text_config"].items() >= expected.items()


def test_the_default_budget_has_room_for_a_prompts_images(checkpoints, monkeypatch):
    def budget(**options):
        llm = load(checkpoints("qwen3_vl")[0], max_model_len=512, kv_cache_memory_bytes=1 << 20, **options)
        return llm._engine.input_processor.request_memory_bytes

    assert budget() == 1280 << 20
    monkeypatch.setattr(preparation, "DEFAULT_BUDGET_BYTES", 1)
    row_bytes = 4 * 3 * qwen_vl.TEXT["hidden_size"]  # with two deepstack features
    assert budget() == 2 * 512 * row_bytes
    assert budget(limit_mm_per_prompt={"image": 3}, mm_processor_kwargs={"max_pixels": 640}) == 2 * 3 * 10 * row_bytes
    assert budget(request_memory_bytes=1 << 20) == 1 << 20
    monkeypatch.setattr(machine, "available_memory", lambda: 2 << 20)
    assert budget() == 1 << 19


def test_images_over_the_budget_are_refused_before_any_is_decoded(vl):
    cut_off = saved(noise(64, 64))[:300]
    prompt = {"prompt": PLACEHOLDER * 10, "multi_modal_data": {"image": [cut_off] * 10}}
    build = vl._engine.input_processor.request
    with pytest.raises(ValueError, match=r"--request-memory-bytes.* max_pixels"):
        asyncio.run(Preparer().run(Budget(1 << 19).claim(), build, "a", prompt, greedy(1)))


def test_the_published_sizes_of_images():
    images = QwenVisionConfig({}, 8, True).images
    sides = [1, 15, 16, 48, 80, 255, 257, 1080, 2160, 3024, 3840, 4032, 4112, 8000]
    for width, height in ((w, h) for w in sides for h in sides if max(w, h) <= 200 * min(w, h)):
        assert images.tiling(images.grid(width, height))[2:] == smart_resize(height, width, 32, 1 << 16, 1 << 24)


@pytest.mark.parametrize("family", only_fast(["qwen3_vl", "qwen3_5"], "qwen3_vl"))
def test_an_adapter_tunes_the_tower_too(tmp_path, family):
    model = qwen_vl.save(tmp_path, family)
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(model, config).eval().requires_grad_(False)
    tuned.save_pretrained(tmp_path / "adapter")
    adapter = LoRARequest("tuned", 1, str(tmp_path / "adapter"))
    results = load(tmp_path).generate([ASKING] * 2, LAYERS, lora_request=[adapter, None], use_tqdm=False)
    assert_equals_reference(results[0], tuned)
    with tuned.disable_adapter():
        assert_equals_reference(results[1], tuned)
    run(load(tmp_path, limit_mm_per_prompt={"image": 0}), "The keeper", greedy(1), lora_request=adapter)


def encoded(tensor):
    torch.save(tensor, buffer := io.BytesIO())
    return base64.b64encode(buffer.getvalue()).decode()


def tower_output(model, images):
    """As vLLM takes it: each embedding, and then its deepstack features."""
    inputs = reference_inputs(model, [], images)
    output = model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"])
    rows = torch.cat([output.pooler_output, *output.deepstack_features], 1)
    return {"image_embeds": rows, "image_grid_thw": inputs["image_grid_thw"]}


def test_image_embeds(checkpoints, vl):
    _, model = checkpoints("qwen3_vl")
    for given in (tower_output(model, IMAGES), [tower_output(model, [image]) for image in IMAGES]):
        assert_equals_reference(run(vl, {"prompt": TEXT, "multi_modal_data": {"image": given}}, LAYERS), model)
    one = given[0]
    turned = one | {"image_grid_thw": one["image_grid_thw"][0, [0, 2, 1]]}
    prompts = [{"prompt": "a", "multi_modal_data": {"image": own}} for own in (one, turned, one)]
    assert [run(vl, prompt, greedy(1)).num_cached_tokens for prompt in prompts] == [0, 0, 48]


@slow
def test_chats_in_python_and_over_http(checkpoints, vl):
    folder, model = checkpoints("qwen3_vl")
    rows = {name: encoded(tensor) for name, tensor in tower_output(model, IMAGES[1:]).items()}
    content = [
        url_part(saved(IMAGES[0])),
        {"type": "text", "text": "and"},
        {"type": "image_embeds", "image_embeds": rows},
    ]
    messages = [{"role": "user", "content": content}]
    (result,) = vl.chat(messages, LAYERS, use_tqdm=False)
    text = f"<|im_start|>user\n{PLACEHOLDER}and{PLACEHOLDER}<|im_end|>\n<|im_start|>assistant\n"
    assert_equals_reference(result, model, text, special=False)
    with serving.serve(folder) as server:
        options = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "allowed_token_ids": list(range(PLAIN))}
        reply = server.send(serving.CHAT, messages=messages, **options).json()
        assert reply["choices"][0]["message"]["content"] == result.outputs[0].text
        assert reply["usage"]["prompt_tokens"] == len(result.prompt_token_ids)
        video = [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": "data:,"}}]}]
        assert "video" in server.send(serving.CHAT, messages=video).json()["error"]["message"].lower()


@pytest.mark.parametrize(
    ("family", "auto"),
    [("qwen3_vl", "AutoModel"), pytest.param("qwen3_5", "AutoModelForSequenceClassification", marks=slow)],
)
def test_pooling_with_images(tmp_path, family, auto):
    model = qwen_vl.save(tmp_path, family, getattr(transformers, auto))
    output, llm = model(**reference_inputs(model, model.tokenizer.encode(TEXT), IMAGES)), load(tmp_path)
    if auto == "AutoModel":
        found, expected = llm.embed(ASKING)[0].outputs.embedding, output.last_hidden_state[0, -1]
        assert_close(torch.tensor(found), expected / expected.norm(), atol=1e-4, rtol=0)
    else:
        assert_close(
            torch.tensor(llm.classify(ASKING)[0].outputs.probs), output.logits[0].softmax(0), atol=1e-4, rtol=0
        )


@pytest.fixture(scope="module", params=only_fast(["qwen3_vl", "qwen3_5_moe"], "qwen3_vl"))
def matrix(request, checkpoints):
    folder, _ = checkpoints(request.param)
    return ImageMatrix(folder, noise(64, 32), [token for token in families.IDS * 2 if token < PLAIN])


@pytest.mark.native
@pytest.mark.parametrize("condition", only_fast(CONDITIONS, "preempted"))
def test_no_bit_changes(matrix, condition):
    matrix.check(condition)


@pytest.mark.native
def test_each_turn_of_an_agent_computes_only_what_is_new(checkpoints):
    folder, _ = checkpoints("qwen3_5")
    llm, messages, before, params = load(folder), [], 0, greedy(6, logprobs=0, allowed_token_ids=range(260, 300))
    for turn in range(4):
        messages.append({"role": "user", "content": [{"type": "image", "image": noise(70, 40, turn)}, "Next?"]})
        (result,) = llm.chat(messages, params, use_tqdm=False)
        assert result.num_cached_tokens >= before - 32
        before = len(result.prompt_token_ids)
        messages.append({"role": "assistant", "content": result.outputs[0].text})
    assert trace(result) == trace(load(folder, enable_prefix_caching=False).chat(messages[:-1], params)[0])


@pytest.mark.native
def test_a_stream_flows_between_strips_which_change_no_bit(checkpoints, vl, monkeypatch):
    whole = trace(run(vl, ASKING, LAYERS))
    monkeypatch.setattr(strips, "MAX_ROWS", 13)
    engine = load(checkpoints("qwen3_vl")[0])._engine
    engine.add(engine.input_processor.request("image", ASKING, LAYERS))
    engine.add(stream := engine.input_processor.request("stream", [5], greedy(200)))
    steps = 0
    while not (results := [output for output in engine.step() if output.request_id == "image" and output.finished]):
        assert stream.generated == (steps := steps + 1)
    assert steps > 3 * 2 * sum(image.width * image.height // 16 // 13 for image in IMAGES)
    assert trace(results[0]) == whole


@slow
def test_a_towers_memory_grows_no_faster_than_the_image(checkpoints):
    llm = load(checkpoints("qwen3_vl")[0], mm_processor_kwargs={"max_pixels": 1 << 24})
    peaks = []
    for side in (200, 400):
        tracemalloc.start()
        for _ in llm._engine.runner.loaded.model.tower.encode({"pixels": np.asarray(noise(side, side))}):
            pass
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 4 * peaks[0]


ROWS = torch.zeros(4, 288)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"image": noise(603, 3)}, "200 to 1"),
        ({"video": [IMAGES]}, "no video, .*: send its frames"),
        ({"image": ROWS}, "image_grid_thw"),
        ({"image": {"image_embeds": ROWS, "image_grid_thw": [2, 4, 2]}}, "image_grid_thw"),
        ({"image": {"image_embeds": ROWS, "image_grid_thw": [1, 4, 3]}}, "image_grid_thw"),
        ({"image": {"image_embeds": ROWS[:, :96], "image_grid_thw": [1, 4, 4]}}, "4, 288"),
        ({"fps": 2}, "fps"),
        ({"size": {"height": 5}}, "height"),
        ({"max_pixels": 0}, "max_pixels"),
        ({"min_pixels": 1 << 20}, "lower max_pixels"),
        ({"do_resize": False}, "multiples of 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_prompts(vl, change, named):
    key = "multi_modal_data" if change.keys() & {"image", "video"} else "mm_processor_kwargs"
    with pytest.raises(ValueError, match=named):
        vl.generate({"prompt": "a", "multi_modal_data": {"image": IMAGES[0]}, key: change})


@pytest.mark.parametrize(
    ("part", "change"),
    [
        *(("preprocessor_config", {name: False}) for name in ("do_rescale", "do_normalize")),
        *(("preprocessor_config", {name: 3}) for name in ("rescale_factor", "patch_size", "merge_size")),
        ("preprocessor_config", {"image_std": [1, 0, 1]}),
        ("vision_config", {"out_hidden_size": 8}),
        ("vision_config", {"deepstack_visual_indexes": [2, 0]}),
        ("vision_config", {"num_position_embeddings": 24}),
        ("rope_parameters", {"mrope_interleaved": False}),
        ("rope_parameters", {"mrope_section": [4, 4]}),
    ],
    ids=str,
)
def test_a_field_that_is_not_honoured_is_refused_by_name(checkpoints, part, change):
    def edit(config):
        fields = config.text_config if part == "rope_parameters" else vars(config)
        fields[part] = fields.get(part, {}) | change

    with pytest.raises(ValueError, match=next(iter(change))):
        load(checkpoints("qwen3_vl")[0], hf_overrides=edit)


QWEN3_8B = {"num_hidden_layers": 36, "intermediate_size": 12288, "num_key_value_heads": 8}
QWEN3_30B = {
    **{"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "tie_word_embeddings": False},
}


@slow
@pytest.mark.parametrize(
    ("family", "text", "width", "billions"),
    [
        ("qwen3_vl", QWEN3_8B, 4096, 8.767),
        ("qwen3_vl_moe", QWEN3_30B, 2048, 31.07),
        ("qwen3_5", {}, 4096, 9.41),
        ("qwen3_5_moe", {}, 2048, 35.11),
    ],
)
def test_the_published_sizes(family, text, width, billions):
    """Qwen3-VL-8B and -30B-A3B, and Qwen3.5-9B and -35B-A3B without their MTP heads."""
    auto, vision = transformers.AutoModelForImageTextToText, {"out_hidden_size": width}
    found, expected = families.parameter_counts(family, auto, text_config=text, vision_config=vision)
    assert found == expected == pytest.approx(billions * 1e9, rel=1e-3)
