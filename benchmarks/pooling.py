"""Times sentence embeddings and a full-size Prithvi tile beside their peers, all in float32.

It needs `pip install onnxruntime`. The engines take turns in each round, so that drift affects all alike.
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from spanwise import LLM

sys.path.append(str(Path(__file__).parent.parent))
from tests.support.plain_prithvi import FULL_SIZE, PlainPrithvi

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
WORDS = "the river rose over its banks and water covered every field near our old village during one long night"
BATCH_SIZES = (8, 16, 32)


def race(title: str, engines: dict[str, Callable[[], object]], rounds: int = 5) -> None:
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(1 + rounds):
        for name, work in engines.items():
            time.sleep(0.3)  # lets the last engine's threads stop spinning
            began = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(values[1:]) for name, values in times.items()}
    print(title)
    for name, seconds in medians.items():
        print(f"  {name:40}{seconds:6.2f} s {seconds / medians['Spanwise']:5.2f}×")


def sentences() -> None:
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS.split(), k=1 + int(draw.expovariate(1 / 30)) % 200)) for _ in range(512)]
    llm, peer = LLM(MINILM, dtype="float32"), SentenceTransformer(MINILM, device="cpu")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(hf_hub_download(MINILM_ONNX, "onnx/model.onnx"), settings)

    def with_onnx(size: int) -> None:
        ordered = sorted(texts, key=len)  # the least padding, as sentence-transformers arranges
        for start in range(0, len(ordered), size):
            inputs = dict(peer.tokenizer(ordered[start : start + size], padding=True, return_tensors="np"))
            sums = (session.run(None, inputs)[0] * inputs["attention_mask"][..., None]).sum(1)
            sums /= np.linalg.norm(sums, axis=1, keepdims=True)

    tokens = sum(map(len, peer.tokenizer(texts).input_ids))
    engines: dict[str, Callable[[], object]] = {"Spanwise": lambda: llm.embed(texts, use_tqdm=False)}
    for size in BATCH_SIZES:
        engines[f"sentence-transformers, batches of {size}"] = lambda size=size: peer.encode(texts, batch_size=size)
        engines[f"ONNX Runtime, batches of {size}"] = lambda size=size: with_onnx(size)
    race(f"MiniLM, 512 sentences of {tokens} tokens in all", engines, rounds=3)


def tile() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(FULL_SIZE))
        llm = LLM(folder, load_format="dummy", dtype="float32")
    plain = torch.inference_mode()(PlainPrithvi(FULL_SIZE).eval())
    pixels, place = torch.randn(1, 6, 512, 512), torch.tensor([[2.0, 48.0]])
    prompt = {"multi_modal_data": {"pixel_values": pixels, "location_coords": place}}
    engines = {"Spanwise": lambda: llm.encode(prompt, use_tqdm=False), "PyTorch": lambda: plain(pixels, place)}
    race("Prithvi-EO-2.0 300M, one tile of 512 × 512", engines, rounds=3)


if __name__ == "__main__":
    for part in (sentences, tile):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
