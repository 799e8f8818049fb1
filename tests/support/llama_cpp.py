"""llama.cpp as a second oracle: its converter, its quantiser, and its results on the files that they write.

It is no dependency. `LLAMA_CPP_SOURCE` names its source folder, and `LLAMA_CPP_PYTHON` a Python that has the
`llama_cpp` package of the same version. Without them, a test that calls this module skips.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch

from tests.support import tiny
from tests.support.families import IDS, start

RUNNER = Path(__file__).with_name("llama_cpp_runner.py")
CONVERTER = """
import sys
import convert_hf_to_gguf
from conversion.base import TextModel

pre = sys.argv.pop(1)
TextModel.get_vocab_base_pre = lambda self, tokenizer: pre  # it knows only published tokenizers, by a hash
convert_hf_to_gguf.main()
"""


def source():
    return Path(_variable("LLAMA_CPP_SOURCE"))


def convert(folder, path, *flags, kind="f32", pre="qwen2"):
    """Converts a checkpoint, with flags such as `--mmproj`. If it has no tokenizer, it is given a tiny one."""
    paths = os.pathsep.join(map(str, (source() / "gguf-py", source())))
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.txt")):
        tiny.save_tokenizer(folder, tiny.byte_level_tokenizer())
    path.parent.mkdir(exist_ok=True)
    arguments = [pre, folder, "--outfile", path, "--outtype", kind, *flags]
    _run([sys.executable, "-c", CONVERTER, *arguments], env=os.environ | {"PYTHONPATH": paths})
    return path


def save_gemma_tokenizer(folder, marks=()):
    """The converter takes only SentencePiece's spelling for Gemma 4, and with a token for each embedding."""
    backend = tiny.sentencepiece_tokenizer()
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.add_special_tokens(list(marks))
    backend.add_special_tokens([f"<unused{id}>" for id in range(backend.get_vocab_size(), tiny.VOCABULARY)])
    return tiny.save_tokenizer(folder, backend)


def quantise(path, recipe="Q4_K_M"):
    """A copy beside the file. K-quants need rows of a multiple of 256. "F32" widens a quantised file."""
    copy = path.with_stem(f"{path.stem}-{recipe}")
    _ask("quantise", path, copy=str(copy), recipe=recipe)
    return copy


def logits(path, ids):
    """`[positions, vocabulary]`, with keys and values in float32."""
    return _ask("logits", path, ids=ids)


def embeddings(path, ids, pooled=False):
    """Each position's final hidden state, or the vector that the file's pooling gives. Neither is normalised."""
    return _ask("embeddings", path, ids=ids, pooled=pooled)


def logits_after_image(path, mmproj, before, image, after, max_tokens=-1):
    """The logits of the ids `after` a PIL image. libmtmd resizes it, and puts the family's markers around it."""
    pixels = np.asarray(image.convert("RGB")).tolist()
    return _ask("image", path, mmproj=str(mmproj), before=before, pixels=pixels, after=after, max_tokens=max_tokens)


def assert_all_agree(folder, path, model, peer_tolerance=1e-4):
    """Spanwise on a checkpoint and on its F32 conversion, and llama.cpp on that, all give Transformers' logits."""
    expected = tiny.reference_logits(model, IDS)
    assert_within({"safetensors": own_logprobs(folder), "GGUF": own_logprobs(path)}, expected, 1e-4)
    assert_within({"llama.cpp": logits(path, IDS)}, expected, peer_tolerance)


def assert_agrees_when_quantised(path, recipe="Q4_K_M", tolerance=1e-4):
    """Exactly, with llama.cpp on the same values widened. With rounded activations, about as closely as its own are."""
    small = quantise(path, recipe)
    exact = logits(quantise(small, "F32"), IDS).log_softmax(1)
    assert_within({recipe: own_logprobs(small)}, exact, tolerance)
    rounded = own_logprobs(small, dtype="auto"), logits(small, IDS).log_softmax(1)
    own, peer = (float((found - exact).abs().median()) for found in rounded)
    print(f"The median with rounded activations: {own:.3f}, and {peer:.3f} in llama.cpp")
    assert own < 1.5 * peer
    return small


def assert_within(found, expected, tolerance):
    """Compares logits or logprobs, as logprobs. It prints the largest differences, which `pytest -rP` shows."""
    differences = {
        name: float((own.log_softmax(1) - expected.log_softmax(1)).abs().max()) for name, own in found.items()
    }
    print(", ".join(f"{name}: {difference:.1e}" for name, difference in differences.items()))
    assert all(difference < tolerance for difference in differences.values()), differences


def own_logprobs(model, prompt=IDS, **options):
    """Spanwise's, at each position of a prompt."""
    with start(model, max_logprobs=-1, **options) as llm:
        result = tiny.run(llm, prompt, tiny.greedy(1, prompt_logprobs=-1, logprobs=-1))
    rows = [row for row in (*result.prompt_logprobs, *result.outputs[0].logprobs) if row]
    return torch.tensor([[row[id].logprob for id in sorted(row)] for row in rows])


def _ask(task, path, **arguments):
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.npy"
        command = [_variable("LLAMA_CPP_PYTHON"), "-I", RUNNER, task, path, result]  # -I hides this module from it
        _run(command, input=json.dumps(arguments))
        return torch.from_numpy(np.load(result))


def _run(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=600, **options)
    assert done.returncode == 0, done.stderr[-3000:]


def _variable(name):
    return os.environ.get(name) or pytest.skip(f"needs llama.cpp: set {name}, as docs/contributing.md says")
