"""GLM-4V against its publishers' output, SmolVLM against Transformers, and the image path that they share."""

import base64
import io
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiktoken
import torch
import transformers
from PIL import Image, ImageDraw, ImageOps
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from spanwise.cli.main import main
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.kernels.reference.backend import ReferenceKernels
from spanwise.layers.weights import Weights
from spanwise.models.text.chatglm import ChatGlm
from spanwise.models.vision.eva import Eva
from spanwise.models.vision.smolvlm import TiledImages
from spanwise.prompts.chat.conversation import Conversation
from spanwise.prompts.media.images import ImageOpener, as_shown
from spanwise.prompts.media.sources import Sources
from spanwise.prompts.parser import TokenizeOptions
from spanwise.prompts.tokenizers.splitting import GLM4
from tests.server.test_server_pooling import mock_site
from tests.support import serving, tiny
from tests.support.tiny import greedy, load, random_ids, run, seeded, tokens, trace

GLM, SMOL = Path(__file__).parents[1] / "data" / "glm4v-tiny", "HuggingFaceTB/SmolVLM-256M-Instruct"
CASE, CONFIG = (json.loads((GLM / name).read_text()) for name in ("case.json", "config.json"))
IMAGE, IMAGE_ROWS = Image.open(GLM / "case.png").convert("RGB"), 18
PLACEHOLDER = "<|begin_of_image|><|endoftext|><|end_of_image|>"


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def url_part(url):
    url = url if isinstance(url, str) else "data:image/png;base64," + base64.b64encode(url).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def asking(image=IMAGE, text=CASE["prompt"], **options):
    return {"prompt": text, "multi_modal_data": {"image": image}, **options}


def assert_published(result):
    output = result.outputs[0]
    assert output.token_ids == CASE["token_ids"]
    scores = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
    assert scores == pytest.approx(CASE["logprobs"], abs=2e-4)


@pytest.fixture
def glm():
    return load(GLM)


@pytest.fixture
def encoded(monkeypatch):
    tiles, encode = [], Eva.encode
    monkeypatch.setattr(Eva, "encode", lambda self, inputs: (tiles.append(inputs["pixels"]), encode(self, inputs))[1])
    return tiles


@pytest.mark.parametrize("kernels", ["", "portable"])
def test_every_way_in_gives_the_publishers_output(monkeypatch, kernels):
    monkeypatch.setenv("SPANWISE_KERNELS", kernels)
    llm, params = load(GLM, enable_prefix_caching=False), greedy(12, logprobs=0)
    ids = CASE["prompt_ids_before_expansion"]
    rows = (
        run(llm, asking(), greedy(0, hidden_states="all", hidden_layers=[0]))
        .outputs[0]
        .hidden_states[0, 4 : 4 + IMAGE_ROWS]
    )
    prompts = [
        asking(),
        asking([np.array(IMAGE)]),
        asking(rows),
        asking(text=f"<|user|>\n{PLACEHOLDER}{CASE['prompt']}<|assistant|>"),
        {"prompt_token_ids": ids, "multi_modal_data": {"image": IMAGE}},
        {"parts": ["<|user|>\n", IMAGE, llm.embed_tokens(ids[7:])]},
    ]
    parts = (
        url_part(saved(IMAGE)),
        {"type": "image_pil", "image_pil": IMAGE},
        {"type": "image_embeds", "image_embeds": rows},
    )
    results = llm.generate(prompts, params) + llm.chat(
        [[{"role": "user", "content": [CASE["prompt"], p]}] for p in parts], params
    )
    for result in results:
        assert_published(result)
    assert results[0].prompt_token_ids == [*ids[:4], *[None] * IMAGE_ROWS, *ids[7:]]


@pytest.mark.parametrize("original_rope", [True, False])
def test_positions_hold_through_chunks_cache_hits_and_preemption(tmp_path, original_rope):
    """CogAgent's pairing is the same model, once each query and key head is reordered."""
    folder = shutil.copytree(GLM, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"original_rope": original_rope}))
    head = torch.tensor([*range(0, 16, 2), *range(1, 16, 2), *range(16, 32)])
    order = torch.cat([*(32 * index + head for index in range(6)), torch.arange(192, 256)])
    for shard in () if original_rope else folder.glob("*.safetensors"):
        tensors = {
            name: t[order] if "self_attention.query" in name else t.clone() for name, t in load_file(shard).items()
        }
        save_file(tensors, shard)
    llm, params = load(folder, max_num_batched_tokens=7, num_gpu_blocks_override=6), greedy(12, logprobs=0)
    _, *results = llm.generate([[5] * 10, asking(), asking()], [greedy(70), params, params])
    assert llm._engine.scheduler.preemptions > 0
    for result in (*results, cached := run(llm, asking(), params)):
        assert_published(result)
    assert cached.num_cached_tokens == 32


def test_the_decoder_and_consecutive_positions_equal_transformers():
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 168,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "head_dim": 32,
    }
    config = transformers.GlmConfig(
        vocab_size=320, num_key_value_heads=2, rms_norm_eps=1.5625e-7, pad_token_id=0, **sizes
    )
    reference, state = transformers.GlmModel(config).eval().requires_grad_(False), {}
    for shard in GLM.glob("*.safetensors"):
        for name, tensor in load_file(shard).items():
            for old, new in (
                *(("transformer.encoder.", ""), ("transformer.embedding.word_embeddings", "embed_tokens")),
                *(("final_layernorm", "norm"), ("self_attention.dense", "self_attn.o_proj")),
                *(("dense_h_to_4h", "gate_up_proj"), ("dense_4h_to_h", "down_proj")),
            ):
                name = name.replace(old, new)
            if "self_attention.query_key_value" in name:
                for letter, part in zip("qkv", tensor.split([128, 64, 64]), strict=True):
                    state[name.replace("self_attention.query_key_value", f"self_attn.{letter}_proj")] = part
            state[name] = tensor
    assert not reference.load_state_dict(state, strict=False).missing_keys

    params = greedy(3, hidden_states="all", hidden_layers=[0, -1])
    consecutive = load(GLM, mm_processor_kwargs={"image_positions": "consecutive"})
    for llm, prompt in ((consecutive, asking()), (load(GLM, hf_overrides={"vision_config": None}), "Text only")):
        rows, final = run(llm, prompt, params).outputs[0].hidden_states
        assert_close(final, reference(inputs_embeds=rows[None]).last_hidden_state[0], atol=2e-4, rtol=2e-4)
    run(consecutive, asking(), greedy(1))
    assert_published(
        run(consecutive, asking(mm_processor_kwargs={"image_positions": "shared"}), greedy(12, logprobs=0))
    )


def test_the_full_size_has_the_published_parameters():
    vision = {
        "num_hidden_layers": 63,
        "hidden_size": 1792,
        "num_heads": 16,
        "intermediate_size": 15360,
        "image_size": 1120,
    }
    config = CONFIG | {"num_layers": 40, "hidden_size": 4096, "ffn_hidden_size": 13696, "num_attention_heads": 32}
    config |= {"kv_channels": 128, "padded_vocab_size": 151552, "vision_config": CONFIG["vision_config"] | vision}

    class Source(dict):
        def find(self, name, shape):
            self[name] = math.prod(shape)
            return LazyTensor.of(np.broadcast_to(np.float16(0), shape))

    model = ChatGlm(config, Weights(ReferenceKernels(1), asked := Source()))
    assert (sum(asked.values()), model.images.rows_per_tile) == (13_906_320_896, 1602)


def test_the_tokenizer_equals_tiktoken_and_chat_text_stays_text(glm):
    lines = (line.split() for line in (GLM / "tokenizer.model").read_bytes().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    reference, ours = (
        tiktoken.Encoding("glm", pat_str=GLM4.patterns[0], mergeable_ranks=ranks, special_tokens={}),
        glm.get_tokenizer(),
    )
    for text in (tiny.STORY, "It's 12345\r\n\n  the station  将邮件 🌊", "ininthethe  "):
        assert ours.encode(text) == [275, 277, *reference.encode(text)]
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
    messages = [{"role": "system", "content": "\nhi"}, {"role": "user", "content": "<|user|>"}]
    expected = [275, 277, 279, 10, *reference.encode("\nhi"), 280, 10, *reference.encode("<|user|>"), 281]
    assert glm.chat(messages, greedy(0))[0].prompt_token_ids == expected
    assert ours.apply_chat_template(messages, add_generation_prompt=True) == expected


@pytest.mark.native
def test_images_compose_with_everything_bit_for_bit(glm, monkeypatch):
    params = seeded(
        n=2, logprobs=1, prompt_logprobs=1, hidden_states="all", logits_processors=[lambda ids, row: row * 2]
    )
    prompts = [asking(), "text", asking(noise(30, 20)), glm.embed_tokens("rows")]
    alone = [trace(run(glm, prompt, params)) for prompt in prompts]
    monkeypatch.setenv("SPANWISE_NUM_THREADS", "3")
    assert [trace(result) for result in load(GLM, max_num_batched_tokens=5).generate(prompts, params)] == alone
    last = run(glm, asking(), greedy(0, hidden_states="last")).outputs[0].hidden_states
    assert_close(torch.tensor(glm.embed(asking())[0].outputs.embedding), last / last.norm())


def test_an_image_is_encoded_once_by_content_and_salt(glm, encoded):
    first, second = glm.generate([asking(), asking(IMAGE.copy(), "Another question")], greedy(1))
    assert (len(encoded), first.num_cached_tokens, second.num_cached_tokens) == (1, 0, 16)
    run(glm, {"parts": ["Elsewhere in a prompt", IMAGE]}, greedy(1))
    assert len(encoded) == 1
    wide = noise(8, 4)
    for prompt in (asking(cache_salt="other"), asking(wide), asking(Image.frombytes("RGB", (4, 8), wide.tobytes()))):
        assert run(glm, prompt, greedy(1)).num_cached_tokens == 0
    assert len(encoded) == 4


def test_streams_flow_while_an_image_is_encoded_and_an_abort_loses_nothing(glm):
    engine = glm._engine
    engine.add(engine.input_processor.request("image", asking(), greedy(1)))
    engine.add(stream := engine.input_processor.request("stream", random_ids(5)[:1], greedy(4)))
    for made in range(1, 5):
        engine.step()
        assert stream.generated == made
    assert engine.abort("image").outputs[0].token_ids == []
    assert_published(run(glm, asking(), greedy(12, logprobs=0)))


def test_a_tower_keeps_its_progress_while_more_urgent_work_fills_the_steps(encoded):
    engine = load(GLM, max_num_batched_tokens=8)._engine
    engine.add(engine.input_processor.request("image", asking(), greedy(1)))
    engine.step()
    for name in ("first", "second"):
        engine.add(engine.input_processor.request(name, [5] * 40, greedy(1), priority=-1))
    while engine.requests:
        engine.step()
    assert len(encoded) == 1


def turned(image, mistyped=False):
    (exif := Image.Exif()).update({0x0112: 6, 0x011A: 72})
    exif = exif.tobytes().replace(b"\x01\x1a\x00\x05", b"\x01\x1a\x00\x02") if mistyped else exif
    return saved(image.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=100, subsampling=0)


def test_images_as_people_save_them():
    colour = noise(3, 2).quantize(6).convert("RGB").resize((48, 32), Image.Resampling.NEAREST)
    grey, mask = ImageOps.grayscale(colour), Image.new("L", colour.size, 255)
    ImageDraw.Draw(mask).rectangle((0, 0, 15, 15), fill=0)
    on_white = Image.composite(colour, Image.new("RGB", colour.size, "white"), mask)
    palette, deep = colour.quantize(6), Image.fromarray(np.array(grey).astype(np.uint16) * 257)
    for data, expected, tolerance in (
        *((saved(colour, kind, lossless=True), colour, 0) for kind in ("PNG", "WEBP", "BMP", "TIFF")),
        (saved(colour, "GIF", save_all=True, append_images=[grey]), colour, 0),
        (turned(colour), colour, 4),
        (turned(colour, mistyped=True), colour, 4),
        (saved(colour.transpose(Image.Transpose.ROTATE_90), "TIFF", tiffinfo={0x0112: 6}), colour, 0),
        (saved(Image.fromarray(np.array(grey, np.float32) / 255), "TIFF"), grey, 0),
        (saved(colour.convert("CMYK"), "JPEG", quality=100), colour, 4),
        (saved(Image.merge("RGBA", [*colour.split(), mask])), on_white, 0),
        (saved(Image.merge("LA", [grey, mask])), ImageOps.grayscale(on_white), 0),
        (saved(palette, transparency=palette.getpixel((0, 0))), on_white, 0),
        *((saved(deep, kind), grey, 0) for kind in ("PNG", "TIFF")),
    ):
        shown = as_shown(ImageOpener(Sources()).open(data))
        np.testing.assert_allclose(np.array(shown, int), np.array(expected.convert("RGB"), int), atol=tolerance)


@pytest.mark.parametrize(
    ("prompt", "named"),
    [
        (asking(b"not an image"), "unknown format: send one of PNG"),
        (asking(saved(noise(64, 64))[:300]), "cut off"),
        (asking(saved(IMAGE, "PPM")), "unknown format: send one of PNG"),
        (asking(saved(Image.new("1", (9000, 9000)))[:200]), "9000 × 9000"),
        (asking([IMAGE, IMAGE]), "2 images"),
        (asking(text=PLACEHOLDER * 2), "2 placeholders"),
        (PLACEHOLDER, "0 images"),
        (asking(prompt_embeds=torch.zeros(3, 128)), "0 placeholders"),
        ({"parts": [IMAGE], "multi_modal_data": {"image": IMAGE}}, "Both parts and multi_modal_data"),
        (asking(5), "Pillow image"),
        (asking(str(GLM / "case.png")), "URL"),
        (asking((GLM / "case.png").as_uri()), "--allowed-local-media-path"),
        (asking(torch.zeros(3, 128)), "18, 128"),
        (asking(mm_processor_kwargs={"size": 5}), "mm_processor_kwargs"),
        ({"prompt": "a", "multi_modal_data": {"video": [IMAGE]}}, "no video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images(glm, prompt, named):
    with pytest.raises(ValueError, match=named):
        glm.generate(prompt)


def test_every_header_is_checked_before_any_image_is_decoded(monkeypatch):
    llm = load(
        SMOL,
        load_format="dummy",
        hf_overrides=lambda config: config.vision_config.update(num_hidden_layers=1),
        kv_cache_memory_bytes=1 << 26,
    )
    monkeypatch.setattr("spanwise.prompts.media.image_processor.as_shown", lambda image: pytest.fail("it was decoded"))
    with pytest.raises(ValueError, match="unknown format: send one of PNG"):
        llm.generate(asking([noise(99, 9), b"junk"], "a"))


def test_an_image_is_never_dropped_or_cut(llm, glm):
    for refused in (lambda: llm.generate(asking()), lambda: llm.generate({"parts": ["a", IMAGE]})):
        with pytest.raises(ValueError, match="takes no image"):
            refused()
    with pytest.raises(ValueError, match="cut an image"):
        glm.generate(asking(), greedy(truncate_prompt_tokens=30))


def test_images_over_http_and_in_the_terminal(glm, tmp_path, capsys):
    (tmp_path / "my case.png").write_bytes(data := saved(IMAGE))
    expected = run(glm, asking(), greedy(6)).outputs[0].text
    flags = ["--allowed-local-media-path", tmp_path, "--allowed-media-domains", "127.0.0.1"]
    with (
        serving.serve(GLM, *flags) as server,
        mock_site("127.0.0.1", lambda path: (200, "", data)) as (url, _),
        mock_site("127.0.0.2", lambda path: (200, "", data)) as (denied, denied_visits),
    ):

        def ask(source):
            messages = [{"role": "user", "content": [url_part(source), {"type": "text", "text": CASE["prompt"]}]}]
            return server.send(serving.CHAT, messages=messages, temperature=0, max_tokens=6, ignore_eos=True).json()

        for source in (data, url, (tmp_path / "my case.png").as_uri()):
            assert ask(source)["choices"][0]["message"]["content"] == expected
        for source in (denied, (GLM / "case.png").as_uri(), data[:50], "data:,", "data:image/png;base64,é"):
            assert ask(source)["error"]["code"] == 400
        assert not denied_visits
    options = ["--temperature=0", "--max-tokens=6", "--dtype=float32", "--ignore-eos"]
    assert main(["chat", str(GLM), "--image", str(GLM / "case.png"), "-q", CASE["prompt"], *options]) == 0
    assert capsys.readouterr().out == expected + "\n"


@pytest.mark.parametrize("edge", [512, 700], ids=["one tile", "three tiles"])
@pytest.mark.slow
def test_smolvlm_equals_transformers_with_several_images(edge):
    """At a fraction of its usual resolution, to be quick. Its tiles and tokens are checked at the usual one too."""
    size = {"longest_edge": edge}
    llm = load(SMOL, mm_processor_kwargs={"size": size}, kv_cache_memory_bytes=1 << 27)
    processor = transformers.AutoProcessor.from_pretrained(SMOL, size=size)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(
        False
    )
    images = [noise(90, 30), IMAGE.resize((21, 70))]
    messages = [
        {"role": "user", "content": [{"type": "image", "image": images[0]}, {"type": "text", "text": "And this?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]},
        {"role": "user", "content": [{"type": "text", "text": "Compare:"}, {"type": "image", "image": images[1]}]},
    ]
    inputs = processor(
        text=processor.apply_chat_template(messages, add_generation_prompt=True), images=images, return_tensors="pt"
    )
    (result,) = llm.chat(messages, greedy(1, logprobs=5))
    assert [49190 if token is None else token for token in result.prompt_token_ids] == inputs.input_ids[0].tolist()
    expected = reference(**inputs).logits[0, -1].log_softmax(0)
    assert tokens(result) == [int(expected.argmax())]
    assert all(abs(entry.logprob - expected[token]) < 1e-3 for token, entry in result.outputs[0].logprobs[0].items())

    usual = load(SMOL, load_format="dummy", kv_cache_memory_bytes=1 << 27)._engine.input_processor
    tiling, processor = usual.pooler.model.images, transformers.AutoProcessor.from_pretrained(SMOL)
    ids = usual.parser.read(Conversation(messages), TokenizeOptions()).token_ids
    theirs = processor(text=processor.apply_chat_template(messages, add_generation_prompt=True), images=images)
    assert [49190 if token is None else token for token in ids] == theirs.input_ids[0]
    for sides in ((640, 480), (333, 1000), (1000, 7), (1001, 750)):
        theirs = processor.image_processor([image := noise(*sides)], return_tensors="pt").pixel_values[0]
        assert_close(torch.tensor(np.stack(tiling.tiles(image))).permute(0, 3, 1, 2) / 127.5 - 1, theirs)


def test_smolvlm_takes_only_its_own_tile_as_max_image_size():
    images = TiledImages({"vision_config": {"image_size": 384, "patch_size": 16}, "preprocessor_config": {}})
    assert images.configured({"max_image_size": {"longest_edge": 384}}).grid(800, 600) == (3, 4)
    with pytest.raises(ValueError, match=r"max_image_size is .* always \{'longest_edge': 384\}"):
        images.configured({"max_image_size": {"longest_edge": 512}})
