"""The ways to name a GGUF model: a file, its parts, a folder, and a repository on a stand-in for the Hub."""

import re
import shutil

import pytest

from spanwise.core.errors import CheckpointError
from spanwise.loading.gguf.locating import absolute_name, find_gguf
from spanwise.loading.hub import ModelFiles
from tests.support.families import IDS, scores, start
from tests.support.hub import REPOSITORY, serving_files
from tests.support.tiny import reference_scores

NAMES = [
    *("Tiny-1B-Q4_K_M.gguf", "Tiny-1B-UD-Q4_K_M.gguf", "Tiny-1B-Q4_K.gguf", "Tiny-1B-F16.gguf", "Tiny-1B-IQ4_XS.gguf"),
    *("BF16/Tiny-1B-BF16-00001-of-00002.gguf", "BF16/Tiny-1B-BF16-00002-of-00002.gguf", "Tiny-1B-UD-Q2_K_XL.gguf"),
    *("mmproj-F16.gguf", "imatrix.gguf", "config.json"),
]


@pytest.fixture
def runs(reference):
    def check(name, **options):
        assert scores(start(name, **options)) == pytest.approx(reference_scores(reference, IDS), abs=5e-4)

    return check


@pytest.fixture
def parts(variant, tmp_path):
    variant(split_max_tensors=8, small_first_shard=True)
    paths = sorted(tmp_path.glob("variant-*.gguf"))
    assert len(paths) == 4
    return paths


def find(name):
    return find_gguf(ModelFiles(str(name), None, None, None))


def test_a_file_by_any_name_and_its_folder(file, tmp_path, runs):
    runs(file, load_format="gguf", quantization="gguf")
    runs(shutil.copy(file, tmp_path / "sha256-0f"))
    shutil.copy(file, tmp_path / "only.gguf"), shutil.copy(file, tmp_path / "mmproj-only.gguf")
    runs(tmp_path)


def test_other_weights_come_first_unless_gguf_is_asked_for(file, folder, tmp_path, runs):
    both = shutil.copytree(folder, tmp_path / "both")
    (both / "empty.gguf").touch()
    runs(both)
    with pytest.raises(CheckpointError, match=r"empty\.gguf is cut off"):
        start(both, load_format="gguf")
    with pytest.raises(CheckpointError, match="no GGUF file of a model"):
        start(folder, load_format="gguf")
    with pytest.raises(ValueError, match="load_format is 'safetensors'"):
        start(file, load_format="safetensors")


def test_a_split_file_by_any_part_or_its_folder(parts, runs):
    for name in (parts[0], parts[2], parts[0].parent):
        runs(name)


def test_parts_that_are_missing_renamed_or_swapped(parts):
    with pytest.raises(CheckpointError, match=r"alone\.gguf has split.no=0 and split.count=4"):
        start(shutil.copy(parts[0], parts[0].with_name("alone.gguf")))
    shutil.copy(parts[1], parts[2])
    with pytest.raises(CheckpointError, match=r"00003-of-00004\.gguf has split.no=1"):
        start(parts[0])
    parts[2].write_bytes(re.sub(rb"(split\.no\x02\0\0\0)\x01", b"\\1\x02", parts[1].read_bytes()))
    with pytest.raises(CheckpointError, match="do not hold each tensor once"):
        start(parts[0])
    parts[3].unlink()
    with pytest.raises(CheckpointError, match=r"00004-of-00004\.gguf is missing"):
        start(parts[0])


def test_a_tag_picks_one_model(tmp_path, monkeypatch):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for tag, index in {"Q4_K_M": 0, "ud-q4_k_m": 1, "Q4_K": 2, "F16": 3, "BF16": 5, "Q2_K_XL": 7, NAMES[6]: 5}.items():
        assert find(f"{tmp_path}:{tag}") == tmp_path / NAMES[index]
    choices = "'BF16', 'F16', 'IQ4_XS', 'Q4_K', 'Q4_K_M', 'UD-Q2_K_XL', 'UD-Q4_K_M' as the tag"
    for ending, cause in {"": f"7 GGUF models.*{choices}", ":Q4": f"no GGUF.*{choices}", ":UD": "2 GGUF"}.items():
        with pytest.raises(CheckpointError, match=cause):
            find(f"{tmp_path}{ending}")
    monkeypatch.chdir(tmp_path)
    assert absolute_name("BF16:BF16") == f"{tmp_path}/BF16:BF16"
    assert absolute_name("owner/tiny:F16") == "owner/tiny:F16"


@pytest.fixture
def hub(file, tmp_path, monkeypatch):
    with serving_files({"tiny-F32.gguf": file.read_bytes()}, tmp_path / "cache", monkeypatch) as server:
        yield server


def downloads(hub):
    return {path.split("/", 5)[5] for path in hub.requests if "/resolve/" in path} & set(hub.files)


def test_only_the_chosen_model_is_downloaded_and_only_once(hub, parts, runs):
    split = {f"big/{path.name.replace('variant', 'tiny-[X]')}": path.read_bytes() for path in parts}
    hub.files |= split | {"tiny-Q8_0.gguf": b"", "mmproj-F32.gguf": b""}
    runs(f"{REPOSITORY}:f32", skip_tokenizer_init=False)
    assert downloads(hub) == {"tiny-F32.gguf"}
    runs(f"{REPOSITORY}:[X]")
    assert downloads(hub) == {"tiny-F32.gguf", *split}
    hub.requests.clear()
    for ending in (":F32", ":[X]", "/tiny-F32.gguf"):
        runs(REPOSITORY + ending, skip_tokenizer_init=False)
    assert hub.requests == []


def test_a_repository_with_one_model_needs_no_tag(hub, runs):
    runs(REPOSITORY)
    hub.requests.clear()
    runs(REPOSITORY)
    assert hub.requests == []
    runs(REPOSITORY, revision="main")
    assert hub.requests


def test_a_tag_that_the_cache_does_not_know_is_looked_up(hub, runs):
    runs(f"{REPOSITORY}:F32")
    hub.files["tiny-NEW.gguf"] = hub.files["tiny-F32.gguf"] + b"\0"
    runs(f"{REPOSITORY}:NEW")


def test_refusals_come_before_any_model_is_downloaded(hub):
    hub.files |= {"config.json": b'{"model_type": "llama"}', "tiny-Q8_0-00001-of-00002.gguf": b""}
    causes = {
        REPOSITORY: "2 GGUF models: pass 'owner/tiny:TAG', with one of 'F32', 'Q8_0'",
        f"{REPOSITORY}:Q4_K_M": "no GGUF models for the tag 'Q4_K_M'.*'F32', 'Q8_0'",
        f"{REPOSITORY}:Q8_0": "lacks the part 'tiny-Q8_0-00002-of-00002.gguf'",
        "owner/absent:Q8_0": "'owner/absent' is not a folder, and cannot be fetched",
    }
    for name, cause in causes.items():
        with pytest.raises(CheckpointError, match=cause):
            start(name)
    assert downloads(hub) == {"config.json"}
