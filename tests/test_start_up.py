"""Text on a CPU needs neither PyTorch nor, once the model is cached, the network."""

import subprocess
import sys

import huggingface_hub
import pytest

from spanwise.loading.hub import ModelFiles
from tests.support import serving
from tests.support.adapters import save_adapter
from tests.support.hub import REPOSITORY, serving_files

USES = """
import sys
import numpy as np
from spanwise import LLM, LoRARequest, SamplingParams

llm = LLM(sys.argv[1], quantization="int4", speculative_config={"method": "ngram"})
edits = dict(repetition_penalty=1.2, logit_bias={5: 1}, bad_words=["the"], logprobs=2, prompt_logprobs=1, n=2)
llm.generate("The keeper", SamplingParams(**edits), lora_request=LoRARequest("tuned", 1, sys.argv[2]))
llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(structured_outputs={"regex": "[a-z]+"}))
llm.embed(["a", {"prompt_embeds": np.ones((3, 72), np.float32)}])
llm.score("a", "b")
(result,) = llm.generate("a", SamplingParams(hidden_states="all", hidden_layers=[1]))
print(sorted({"torch", "transformers", "PIL"} & sys.modules.keys()), type(result.outputs[0].hidden_states).__name__)
"""


@pytest.mark.native
def test_pytorch_is_imported_only_when_a_tensor_is_asked_for(folder, reference, tmp_path):
    save_adapter(reference, tmp_path)
    assert subprocess.check_output([sys.executable, "-c", USES, folder, tmp_path], text=True) == "[] Tensor\n"


@pytest.mark.native
def test_a_server_never_loads_pytorch(folder):
    with serving.serve(folder) as server:
        server.post("/v1/completions", prompt="a", logprobs=1, frequency_penalty=1)
        server.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=3)
        server.post("/v1/embeddings", input="a", encoding_format="base64")
        with open(f"/proc/{server.process.pid}/maps") as maps:
            libraries = maps.read()
    assert "_multiarray_umath" in libraries
    assert "libtorch" not in libraries


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with serving_files({path.name: path.read_bytes() for path in folder.iterdir()}, tmp_path, monkeypatch) as server:
        yield server


def test_a_cached_model_is_found_without_the_network_only_if_it_is_whole(hub):
    def asks(pattern, revision=None):
        hub.requests.clear()
        assert ModelFiles(REPOSITORY, revision, None, None).fetch([pattern]) == snapshot
        return bool(hub.requests)

    snapshot = ModelFiles(REPOSITORY, None, None, None).fetch(["*"])
    assert not any([asks("tokenizer*"), asks("modules.json"), asks("*.safetensors", snapshot.name)])
    assert asks("tokenizer*", "main")
    (snapshot / "tokenizer_config.json").unlink()
    assert asks("tokenizer*")
    assert (snapshot / "tokenizer_config.json").exists()


def test_a_mirror_whose_index_is_ahead_of_its_files(hub):
    hub.indexed_commit = "a" * 40
    snapshot = ModelFiles(REPOSITORY, None, None, None).fetch(["tokenizer*"])
    assert {path.name for path in snapshot.iterdir()} == {"config.json", "tokenizer.json", "tokenizer_config.json"}


def test_the_hubs_own_cache_is_understood(monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    downloaded = ModelFiles(name, "main", None, None).fetch(["tokenizer_config.json"])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert ModelFiles(name, None, None, None).fetch(["tokenizer_config.json"]) == downloaded
