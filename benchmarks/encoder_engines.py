"""Times one engine on sentences, a Prithvi tile or an image. Each line of JSON on its input gets one in reply.

turns.py runs this under each engine's own Python, so it needs only NumPy and that engine's packages.
"""

import functools
import json
import os
import random
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

MINILM, SMOLVLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = "the river rose over its banks and water covered every field near our old village during one long night"
QUESTION, ANSWER_TOKENS = "Describe it.", 32
OPENVINO_TYPES = {"float32": "f32", "bfloat16": "bf16"}

Runner = Callable[..., Any]
"""Takes a case's input, and one of the engine's settings as keywords."""


def new_sentences(_: int) -> list[str]:
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS.split(), k=1 + int(draw.expovariate(1 / 30)) % 200)) for _ in range(512)]


def new_tile(seed: int) -> tuple[Any, Any]:
    """Its pixels and its location."""
    return np.random.default_rng(seed).standard_normal((1, 6, 512, 512), np.float32), np.float32([[2, 48]])


def new_image(seed: int) -> Any:
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (480, 640, 3), np.uint8))


def exported(folder: Path, export: Callable[[Path], object]) -> Path:
    """Exports unless the folder exists. An export that is cut short leaves none."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            export(unfinished := Path(scratch, folder.name))
            unfinished.rename(folder)
    return folder


def export_with_optimum(model: str, task: str, folder: Path) -> None:
    command = [str(Path(sys.executable).with_name("optimum-cli")), "export", "openvino", "--library", "transformers"]
    subprocess.run([*command, "-m", model, "--task", task, "--weight-format", "fp32", str(folder)], check=True)


@functools.cache
def request_queue(model: Path, precision: str, streams: int) -> Any:
    """OpenVINO's asynchronous requests. With several streams, each has its own cores."""
    import openvino

    properties = {"INFERENCE_PRECISION_HINT": OPENVINO_TYPES[precision]}
    properties |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(streams)} if streams > 1 else {}
    return openvino.AsyncInferQueue(openvino.compile_model(model, "CPU", properties))


def plain_prithvi() -> dict[str, Any]:
    """By its path, since a peer's environment has no Spanwise."""
    return runpy.run_path(str(Path(__file__).parent.parent / "tests/support/plain_prithvi.py"))


def spanwise_sentences(precision: str) -> Runner:
    from spanwise import LLM

    llm = LLM(MINILM, dtype=precision)
    return lambda texts: [result.outputs.embedding for result in llm.embed(texts, use_tqdm=False)]


def pytorch_sentences(precision: str) -> Runner:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINILM, device="cpu", model_kwargs={"dtype": precision}).encode  # which sorts them


def openvino_sentences(precision: str, exports: str) -> Runner:
    from tokenizers import Tokenizer

    folder = exported(Path(exports, "minilm"), functools.partial(export_with_optimum, MINILM, "feature-extraction"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def run(texts: list[str], batch_size: int, streams: int) -> Any:
        queue = request_queue(folder / "openvino_model.xml", precision, streams)
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, sums = sorted(range(len(rows)), key=lambda at: -len(rows[at])), {}  # for the least padding

        def pool(request: Any, batch: tuple[list[int], Any]) -> None:
            states = request.get_output_tensor(0).data
            sums.update(zip(batch[0], np.einsum("bt,bth->bh", batch[1].astype(np.float32), states), strict=True))

        queue.set_callback(pool)
        for start in range(0, len(order), batch_size):
            own = order[start : start + batch_size]
            ids = np.array([rows[at] + [0] * (len(rows[own[0]]) - len(rows[at])) for at in own])
            mask = np.sign(ids)
            queue.start_async({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}, (own, mask))
        queue.wait_all()
        vectors = np.stack([sums[at] for at in range(len(rows))])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return run


def spanwise_tile(precision: str) -> Runner:
    import torch

    from spanwise import LLM

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(plain_prithvi()["FULL_SIZE"]))
        llm = LLM(folder, load_format="dummy", dtype=precision)

    def run(tile: tuple[Any, Any]) -> Any:
        pixels, place = map(torch.from_numpy, tile)
        prompt = {"multi_modal_data": {"pixel_values": pixels, "location_coords": place}}
        return llm.encode(prompt, use_tqdm=False)[0].outputs.data

    return run


def full_size_prithvi() -> Any:
    import torch

    torch.manual_seed(0)
    module = plain_prithvi()
    return module["PlainPrithvi"](module["FULL_SIZE"]).eval()


def pytorch_tile(precision: str) -> Runner:
    import torch

    network = full_size_prithvi().to(dtype := getattr(torch, precision))
    network.decoder.to(memory_format=torch.channels_last)
    # The location's embedding is in float32, and widens what it is added to.
    network.encoder.blocks[0].register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
    return torch.inference_mode()(lambda tile: network(*(torch.from_numpy(part).to(dtype) for part in tile)).float())


def openvino_tile(precision: str, exports: str) -> Runner:
    import openvino

    def export(folder: Path) -> None:
        import torch

        example = tuple(map(torch.from_numpy, new_tile(0)))
        shapes = [list(part.shape) for part in example]  # fixed ones, which it runs faster
        model = openvino.convert_model(full_size_prithvi(), example_input=example, input=shapes)
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

    path = exported(Path(exports, "prithvi"), export) / "model.xml"
    model = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": OPENVINO_TYPES[precision]})
    return lambda tile: model(tile)[0]


def spanwise_image(precision: str) -> Runner:
    from spanwise import LLM, SamplingParams

    llm, params = (
        LLM(SMOLVLM, dtype=precision),
        SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, min_tokens=ANSWER_TOKENS),
    )

    def run(image: Any) -> Any:
        prompt = {"prompt": QUESTION, "multi_modal_data": {"image": image}}
        return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids

    return run


def answering(network: Any) -> Runner:
    """For a network with Transformers' `generate`."""
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(SMOLVLM)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}

    def run(image: Any) -> Any:
        text = processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt")
        ids = network.generate(**inputs, do_sample=False, min_new_tokens=ANSWER_TOKENS, max_new_tokens=ANSWER_TOKENS)
        return ids[0, -ANSWER_TOKENS:]

    return run


def pytorch_image(precision: str) -> Runner:
    from transformers import AutoModelForImageTextToText

    return answering(AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=precision))


def openvino_image(precision: str, exports: str) -> Runner:
    from optimum.intel import OVModelForVisualCausalLM

    folder = exported(Path(exports, "smolvlm"), functools.partial(export_with_optimum, SMOLVLM, "image-text-to-text"))
    kind = OPENVINO_TYPES[precision]
    properties = {"INFERENCE_PRECISION_HINT": kind, "KV_CACHE_PRECISION": kind}  # its cache is otherwise in 8 bits
    network = OVModelForVisualCausalLM.from_pretrained(folder, ov_config=properties)
    answer, all_at_once = answering(network), network.vision_embeddings.request

    def tile_by_tile(streams: int, inputs: dict[str, Any]) -> list[Any]:
        queue, found = request_queue(folder / "openvino_vision_embeddings_model.xml", precision, streams), {}
        queue.set_callback(lambda request, at: found.update({at: request.get_output_tensor(0).data.copy()}))
        for at in range(len(inputs["pixel_values"])):
            queue.start_async({name: tiles[at : at + 1].numpy() for name, tiles in inputs.items()}, at)
        queue.wait_all()
        return [np.concatenate([found[at] for at in sorted(found)])]

    def run(image: Any, streams: int) -> Any:
        network.vision_embeddings.request = functools.partial(tile_by_tile, streams) if streams > 1 else all_at_once
        return answer(image)

    return run


INPUTS: dict[str, Callable[[int], Any]] = {"sentences": new_sentences, "tile": new_tile, "image": new_image}
ENGINES: dict[str, dict[str, Callable[..., Runner]]] = {
    "spanwise": {"sentences": spanwise_sentences, "tile": spanwise_tile, "image": spanwise_image},
    "pytorch": {"sentences": pytorch_sentences, "tile": pytorch_tile, "image": pytorch_image},
    "openvino": {"sentences": openvino_sentences, "tile": openvino_tile, "image": openvino_image},
}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # engines print too
    job = json.loads(input())
    runner = ENGINES[job["engine"]][job["case"]](**job["options"])
    print("{}", file=replies)
    for request in map(json.loads, sys.stdin):
        given, began = INPUTS[job["case"]](request["round"]), time.perf_counter()
        result = runner(given, **request["setting"])
        seconds = time.perf_counter() - began
        np.save(request["result"], np.asarray(result))
        print(json.dumps({"seconds": seconds}), file=replies)


if __name__ == "__main__":
    main()
