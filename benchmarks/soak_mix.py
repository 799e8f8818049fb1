"""The soak test's tiny model, and the requests that it is sent. Each is a function of a random generator."""

import base64
import io
import json
import os
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from PIL import Image
from safetensors.numpy import save, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Request = tuple[str, dict[str, Any]]
COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
WIDTH, LAYERS, VOCABULARY, CONTEXT, RANK = 64, 2, 262, 384, 4
SIDE, PATCH = 32, 8
MARKS = ["<image>", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "<row_1_col_2>"]
TEMPLATE = (
    "{% for tool in tools or [] %}[tool] {{ tool.function.name }}\n{% endfor %}"
    "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}[assistant] "
)
WORDS = ["the", "keeper", "climbed", "stairs", "night", "weather", "book", "太阳", "é", "🌊"]
OPENINGS = ["", "You are a careful assistant, and you answer briefly. ", "Here is the keeper's log for the night. " * 2]

if os.environ.get("SOAK_SLOW_MASKS"):  # in the crowded server: no mask over so few tokens is really slow
    from spanwise.readouts import guide

    guide.COSTLY_MASK_SECONDS = 1e-4


def tower_shapes() -> dict[str, tuple[int, ...]]:
    layer = "encoder.layers.0"
    matrices = [
        *(f"{layer}.self_attn.{name}_proj" for name in ("q", "k", "v", "out")),
        f"{layer}.mlp.fc1",
        f"{layer}.mlp.fc2",
    ]
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(matrices, (WIDTH, WIDTH))
    shapes |= dict.fromkeys((f"{layer}.layer_norm1", f"{layer}.layer_norm2", "post_layernorm"), (WIDTH,))
    shapes["embeddings.patch_embedding"] = WIDTH, 3, PATCH, PATCH
    shapes = {
        f"{name}.{part}": own
        for name, shape in shapes.items()
        for part, own in (("weight", shape), ("bias", shape[:1]))
    }
    shapes["embeddings.position_embedding.weight"] = (SIDE // PATCH) ** 2, WIDTH
    connector = {"model.connector.modality_projection.proj.weight": (WIDTH, 4 * WIDTH)}
    return {f"model.vision_model.{name}": shape for name, shape in shapes.items()} | connector


def save_model(folder: Path) -> None:
    """A random SmolVLM that reads bytes, and an adapter for it."""
    normal = np.random.default_rng(0).normal
    projections = [*(f"self_attn.{n}_proj" for n in "qkvo"), *(f"mlp.{n}_proj" for n in ("gate", "up", "down"))]
    layers = [f"model.text_model.layers.{layer}" for layer in range(LAYERS)]
    norms = [
        "model.text_model.norm",
        *(f"{layer}.{n}_layernorm" for layer in layers for n in ("input", "post_attention")),
    ]
    weights = {f"{layer}.{name}": normal(0, 0.2, (WIDTH, WIDTH)) for layer in layers for name in projections}
    weights |= {name: normal(0, 0.2, (VOCABULARY, WIDTH)) for name in ("model.text_model.embed_tokens", "lm_head")}
    weights |= {name: normal(1, 0.2, WIDTH) for name in norms}
    weights = {f"{name}.weight": values for name, values in weights.items()}
    weights |= {name: normal(0, 0.2, shape) for name, shape in tower_shapes().items()}
    save_file({name: values.astype("f4") for name, values in weights.items()}, folder / "model.safetensors")
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 4}
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "eos_token_id": 0,
        "text_config": sizes
        | {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT},
        "vision_config": sizes | {"num_hidden_layers": 1, "image_size": SIDE, "patch_size": PATCH},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"longest_edge": 2 * SIDE}}))

    (adapter := folder / "adapter").mkdir()
    tuned = [f"base_model.model.{layer}.{name}" for layer in layers for name in projections]
    shapes = {"lora_A": (RANK, WIDTH), "lora_B": (WIDTH, RANK)}
    halves = {f"{name}.{half}.weight": normal(0, 0.2, shapes[half]).astype("f4") for name in tuned for half in shapes}
    save_file(halves, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))

    pieces = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", *MARKS])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE}))


def server_flags(folder: Path) -> list[str]:
    features = ["--enable-lora", f"--lora-modules=tuned={folder / 'adapter'}", "--tool-call-parser=hermes"]
    features += ["--allowed-media-domains=127.0.0.1"]
    return [str(folder), "--served-model-name=tiny", "--logits-processors=raising=soak_mix:raising", *features]


def raising(after: int) -> Callable[[list[int], Any], Any]:
    """A factory of logits processors, which the server imports."""

    def process(output_ids: list[int], logits: Any) -> Any:
        if len(output_ids) >= after:
            raise RuntimeError("It was asked to fail.")
        return logits

    return process


def one_of(count: int, random: Random) -> Random:
    """For what the server keeps in a bounded cache: endless variety would fill it slowly, and look like a leak."""
    return Random(random.randrange(count))


def text(random: Random) -> str:
    return random.choice(OPENINGS) + " ".join(random.choices(WORDS, k=random.randint(1, 16)))


def rows(random: Random, width: int = WIDTH) -> str:
    values = np.random.default_rng(random.getrandbits(32)).normal(0, 0.2, (random.randint(1, 60), width))
    return base64.b64encode(save({"rows": values.astype("f2")})).decode()


def messages(random: Random) -> list[dict[str, Any]]:
    embedded = [{"type": "prompt_embeds", "data": rows(random)}] * (random.random() < 0.2)
    return [{"role": "user", "content": [{"type": "text", "text": text(random)}, *embedded]}]


def model(random: Random) -> str:
    return random.choice(["tiny", "tiny", "tuned"])


def schema(random: Random) -> dict[str, Any]:
    random = one_of(4, random)
    fields = {"n": {"type": "integer", "minimum": 0, "maximum": random.randint(1, 999)}, "word": {"enum": WORDS}}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def sampling(random: Random) -> dict[str, Any]:
    options = {"n": random.randint(2, 3), "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.2, "stop": ["e", "th"]}
    options |= {"frequency_penalty": 0.5, "logits_processors": ["dry"], "priority": random.randint(-2, 2)}
    fields = {"seed": random.getrandbits(32), "max_tokens": random.randint(1, 40), "stream": random.random() < 0.5}
    fields["model"] = model(random)
    return fields | {name: value for name, value in options.items() if random.random() < 0.2}


def completion(random: Random, **fields: Any) -> Request:
    return COMPLETE, {"prompt": text(random), "logprobs": 1, **sampling(random), **fields}


def chat(random: Random, **fields: Any) -> Request:
    return CHAT, {"messages": messages(random), "logprobs": True, "top_logprobs": 2, **sampling(random), **fields}


def constrained(random: Random) -> Request:
    grammars = [{"json": schema(random)}, {"regex": "[a-f]{2,9}( [0-9]+)*"}, {"choice": WORDS}]
    return completion(random, structured_outputs=random.choice(grammars), stop=None)


def beams(random: Random) -> Request:
    search = {"use_beam_search": True, "n": random.randint(2, 4), "max_tokens": random.randint(1, 16)}
    return COMPLETE, {"model": model(random), "prompt": text(random), "logprobs": 1, **search}


def tool_call(random: Random) -> Request:
    pair = one_of(4, random)
    tools = [{"type": "function", "function": {"name": name, "parameters": schema(pair)}} for name in ("f", "g")]
    choice = random.choice(["auto", "required", {"type": "function", "function": {"name": "g"}}])
    return chat(random, tools=tools, tool_choice=choice, parallel_tool_calls=False, stop=None, max_tokens=90)


def translated(random: Random) -> Request:
    fields, turns = (
        {"model": model(random), "seed": random.getrandbits(32)},
        [{"role": "user", "content": text(random)}],
    )
    if random.random() < 0.5:
        return "/v1/responses", fields | {"input": turns, "max_output_tokens": 20}
    return "/v1/messages", fields | {"messages": turns, "max_tokens": 20}


def seeing(url: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def data_url(image: Image.Image, kind: str = "PNG") -> str:
    image.save(file := io.BytesIO(), kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def image(random: Random) -> Request:
    """Some are large enough that several cannot be decoded at once."""
    own = one_of(12, random)
    pixels = np.random.default_rng(own.getrandbits(32)).integers(0, 256, (8, 24, 3), np.uint8)
    picture = Image.fromarray(pixels).resize(own.choice([(90, 30), (90, 30), (1500, 500)]), Image.Resampling.NEAREST)
    return chat(random, messages=seeing(data_url(picture, own.choice(["PNG", "JPEG", "WEBP"]))))


def large_reply(random: Random) -> Request:
    """It is written in pieces."""
    prompt = text(one_of(10, random)) + OPENINGS[2]
    return completion(random, prompt=prompt, echo=True, logprobs=20, prompt_logprobs=20, n=2, max_tokens=2)


def large_body(random: Random) -> Request:
    """It is parsed in pieces, and only the end of its text is tokenised."""
    return completion(random, prompt=(text(random) + " ") * 4000, truncate_prompt_tokens=50, unknown=[0.5] * 60_000)


def ambiguous(random: Random) -> Request:
    grammar = {"grammar": "start: e\ne: e e | /[a-z ]/"}
    search = {"use_beam_search": True, "n": 2, "stream": False} if random.random() < 0.2 else {}
    return completion(random, structured_outputs=grammar, **search)


GOOD: dict[str, Callable[[Random], Request]] = {
    "text": completion,
    "chat": chat,
    "token ids": lambda r: completion(r, prompt=[r.choices(range(257), k=r.randint(1, 99)) for _ in range(2)]),
    "embeddings prompt": lambda r: completion(r, prompt=None, prompt_embeds=rows(r)),
    "prompt scores": lambda r: completion(
        r, prompt=text(one_of(10, r)), echo=True, prompt_logprobs=2, max_tokens=r.choice([0, 5])
    ),
    "hidden states": lambda r: completion(r, hidden_states=r.choice(["last", "all"]), encoding_format="base64"),
    "grammar": constrained,
    "ambiguous grammar": ambiguous,
    "image": image,
    "many samples": lambda r: completion(r, n=40, max_tokens=2),
    "many prompts": lambda r: completion(r, prompt=[r.choices(range(257), k=9) for _ in range(12)], max_tokens=2),
    "large reply": large_reply,
    "large body": large_body,
    "beams": beams,
    "tool call": tool_call,
    "responses or messages": translated,
    "pooling": lambda r: ("/v1/embeddings", {"model": model(r), "input": [text(r), text(r)]}),
    "scoring": lambda r: ("/v1/rerank", {"query": text(r), "documents": [text(r), text(r)]}),
}
"""Requests that must be answered, exactly as they are when alone."""


def long_stream(random: Random) -> Request:
    return completion(random, stream=True, stop=None, ignore_eos=True, max_tokens=80, logprobs=20)


def failing(random: Random) -> Request:
    processors = [{"name": "raising", "args": [random.randint(0, 8)]}]
    return completion(random, logits_processors=processors, stop=None, ignore_eos=True, max_tokens=10)


def oversized(random: Random) -> Request:
    """Within each field's own limit, and past a budget."""
    return random.choice(
        [
            lambda: completion(random, prompt=OPENINGS[2], prompt_logprobs=20, n=4096),
            lambda: completion(random, hidden_states="all", n=1000, max_tokens=200),
            lambda: completion(random, prompt="太阳 " * 100_000),
            lambda: chat(random, messages=seeing(data_url(Image.new("1", (1_000_000, 1))))),
            lambda: chat(random, messages=seeing(data_url(Image.new("1", (3000, 3000))))),
        ]
    )()


def malformed(random: Random) -> tuple[str, bytes]:
    spoilers = [{"prompt": [VOCABULARY]}, {"prompt": "a" * CONTEXT}, {"temperature": "hot"}, {"n": 10**9}]
    spoilers += [{"prompt_embeds": rows(random)[:40]}, {"prompt_embeds": rows(random, WIDTH + 1)}]
    spoilers += [{"structured_outputs": {"regex": "(" + text(random)}}]
    data = json.dumps(completion(random, **random.choice(spoilers))[1]).encode()
    return COMPLETE, random.choice([data, data, data[: random.randrange(len(data))], random.randbytes(99)])
