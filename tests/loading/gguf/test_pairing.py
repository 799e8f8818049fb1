"""How a GGUF model finds its mmproj file, and what happens when there is none or a wrong one."""

import logging
import shutil

import numpy as np
import pytest

from spanwise.core.errors import CheckpointError
from spanwise.loading.gguf.container import open_gguf
from spanwise.loading.gguf.pairing import Neighbours, find_mmproj
from spanwise.loading.hub import ModelFiles
from tests.loading.gguf.test_names import downloads
from tests.loading.gguf.test_towers import assert_qwen_sees, convert_qwen
from tests.models.test_vision import noise
from tests.support.gguf_files import write
from tests.support.hub import REPOSITORY, serving_files
from tests.support.qwen_vl import PLACEHOLDER
from tests.support.tiny import greedy, load, run, tokens

MODEL = "Tiny3.5-4B-UD-Q4_K_XL.gguf"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A model's file, its mmproj file and its reference."""
    path, model = convert_qwen(folder := tmp_path_factory.mktemp("pair"))
    return path, folder / "mmproj-F32.gguf", model


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()


def rewrite(path, copy, metadata, tensors=None):
    file = open_gguf(path)
    stored = {name: own.lazy(own.shape).read() for name, own in file.tensors.items()}
    return write(copy, file.metadata | metadata, stored | (tensors or {}))


@pytest.mark.parametrize(
    ("names", "own"),
    [
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-Q8_0.gguf", "mmproj-BF16.gguf"], 3),
        (["mmproj-F32.gguf", "mmproj-model-f16-4B.gguf", "Tiny3.5-4B-IQ4_XS.gguf", "imatrix.gguf"], 1),
        (["mmproj-F16.gguf", "Tiny3.5-4B.mmproj-Q8_0.gguf", "Other-4B-Q4_0.gguf"], 1),
        (["mmproj-tiny3.5-4b-f16.gguf", "mmproj-Tiny3.5-9B-bf16.gguf", "Tiny3.5-9B-Q8_0.gguf"], 0),
        (["mmproj-F16.gguf", "Other-4B-Q4_0.gguf"], None),
        (["mmproj-Tiny3.5-4B-tuned-F16.gguf"], None),
        (["other/mmproj-F16.gguf", "mmproj.txt"], None),
    ],
)
def test_which_neighbour_is_its_own(tmp_path, tmp_path_factory, monkeypatch, names, own):
    touch(tmp_path, [MODEL, *names])
    touch(elsewhere := tmp_path_factory.mktemp("working"), names)
    monkeypatch.chdir(elsewhere)
    for name in tmp_path / MODEL, f"{tmp_path}:Q4_K_XL":
        found = Neighbours(ModelFiles(str(name), None, None, None), tmp_path / MODEL).own_projector()
        assert found == (None if own is None else str(tmp_path / names[own]))


def test_a_folder_or_a_tag_names_one(tmp_path):
    touch(tmp_path, ["mmproj-F16.gguf", "mmproj-F32.gguf", MODEL])
    files = ModelFiles(str(tmp_path / MODEL), None, None, None)
    assert [find_mmproj(files, f"{tmp_path}{tag}").name for tag in ("", ":f32")] == [
        "mmproj-F16.gguf",
        "mmproj-F32.gguf",
    ]
    touch(tmp_path, ["mmproj-Other-F16.gguf", "empty/README"])
    with pytest.raises(CheckpointError, match=r"no single mmproj file.*'mmproj-F32.gguf', 'mmproj-Other-F16.gguf'"):
        find_mmproj(files, f"{tmp_path}:F16")
    with pytest.raises(CheckpointError, match="empty has no mmproj file"):
        find_mmproj(files, str(tmp_path / "empty"))


def test_one_copy_is_downloaded_once_and_only_for_images(pair, tmp_path, monkeypatch):
    path, mmproj, model = pair
    files = {f"Q4/{MODEL}": path.read_bytes(), "Other-Q8_0.gguf": b""}
    files |= {"mmproj-BF16.gguf": mmproj.read_bytes(), "mmproj-F32.gguf": mmproj.read_bytes() + b"\0"}
    name = f"{REPOSITORY}:Q4_K_XL"
    with serving_files(files, tmp_path, monkeypatch) as hub:
        load(name, limit_mm_per_prompt={"image": 0})
        assert downloads(hub) == {f"Q4/{MODEL}"}
        load(name)
        assert downloads(hub) == {f"Q4/{MODEL}", "mmproj-BF16.gguf"}
        hub.requests.clear()
        assert_qwen_sees(load(name), model)
        assert hub.requests == []
        load(name, mmproj="mmproj-F32.gguf")
        assert downloads(hub) == {"mmproj-F32.gguf"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("README", "no mmproj file, such as mmproj-F16.gguf, lies beside it"),
        ("mmproj-Other-F16.gguf", "nothing in the name of 'mmproj-Other-F16.gguf' ties it to this model"),
        ("mmproj-F16.gguf", "mmproj-F16.gguf is cut off"),
    ],
)
def test_without_its_tower_it_runs_text_and_says_why_not_images(pair, tmp_path, caplog, name, cause):
    touch(tmp_path, [name])
    with caplog.at_level(logging.WARNING):
        llm = load(shutil.copy(pair[0], tmp_path))
    assert (cause in caplog.text) == (name != "README")
    assert len(tokens(run(llm, "Hello", greedy(2)))) == 2
    with pytest.raises(ValueError, match=cause):
        run(llm, {"prompt": PLACEHOLDER, "multi_modal_data": {"image": noise(9, 9)}}, greedy(1))
    with pytest.raises(ValueError, match=cause):
        llm.chat([{"role": "user", "content": [{"type": "image", "image": noise(9, 9)}]}], greedy(1))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"clip.vision.projection_dim": 64}, "it gives rows of 64, and the model's are 96"),
        ({"clip.projector_type": "gemma3"}, "is 'gemma3', and this qwen3vl takes 'qwen3vl_merger'"),
        ({"clip.vision.is_deepstack_layers": None}, "0 deepstack layers, and the model takes 2"),
        ({"clip.has_vision_encoder": None}, "holds no vision tower"),
        ({"clip.use_silu": True}, "clip.use_silu"),
        ({"clip.vision.window_size": 112}, "'clip.vision.window_size', which is not supported"),
        ({}, r"wrong.gguf has the tensor 'v.class_embd', which its family does not use"),
    ],
)
def test_a_named_file_that_does_not_fit_is_refused(pair, tmp_path, changes, cause):
    wrong = rewrite(pair[1], tmp_path / "wrong.gguf", changes, {"v.class_embd": np.ones(4, np.float32)})
    with pytest.raises(CheckpointError, match=cause):
        load(pair[0], mmproj=wrong)


def test_a_neighbour_with_another_title_gets_a_warning(pair, tmp_path, caplog):
    rewrite(pair[1], tmp_path / pair[1].name, {"general.name": "Base"})
    with caplog.at_level(logging.WARNING):
        load(rewrite(pair[0], tmp_path / MODEL, {"general.name": "Tuned"}))
    assert "mmproj-F32.gguf, titled 'Base': check that they belong together" in caplog.text


def test_files_in_the_wrong_places(pair, file, folder):
    path, mmproj, _ = pair
    for model, tower, cause in [
        (mmproj, None, "a multimodal projector, not a model.*this one as mmproj"),
        (path, path, "holds no vision tower"),
        (file, mmproj, "this llama takes none"),
        (folder, mmproj, "mmproj is for a GGUF model"),
        (path, "absent.gguf", "absent.gguf cannot be read"),
    ]:
        with pytest.raises(ValueError, match=cause):
            load(model, mmproj=tower)
