"""An override of the rotary settings, against a checkpoint that was saved with the result."""

import json
from dataclasses import replace

import pytest

from spanwise.loading.model_config import WholeConfig, read_config
from spanwise.options import EngineArgs
from tests.support import families, gemma, tiny

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}
YARN, THETA = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 175}, {"rope_theta": 300.0}
SAVED = {"newer": {"rope_parameters": LLAMA3 | THETA}, "older": {"rope_scaling": LLAMA3, **THETA}}


def scores(folder, rotary, **options):
    config = json.loads((folder / "config.json").read_text())
    rest = {name: value for name, value in config.items() if not name.startswith("rope_")}
    (folder / "config.json").write_text(json.dumps(rest | rotary))
    with families.start(folder, **options) as llm:
        return families.scores(llm)


@pytest.mark.parametrize("spelling", SAVED)
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_parameters": YARN}, YARN | THETA),
        ({"rope_scaling": YARN}, YARN | THETA),
        ({"rope_scaling": {"rope_type": "default"}}, THETA),
        ({"rope_scaling": None, "rope_parameters": None}, THETA),
        ({"rope_theta": 50.0}, LLAMA3 | {"rope_theta": 50.0}),
        ({"rope_theta": 50.0, "rope_parameters": YARN}, YARN | {"rope_theta": 50.0}),
        ({"rope_parameters": {"factor": 2.0}}, LLAMA3 | THETA | {"factor": 2.0}),
    ],
)
def test_either_spelling_overrides_either(tmp_path, spelling, overrides, meant):
    tiny.save_model(tmp_path)
    found = scores(tmp_path, SAVED[spelling], hf_overrides=overrides)
    assert found == scores(tmp_path, {"rope_parameters": meant}) != scores(tmp_path, SAVED[spelling])


def test_clearing_a_spelling_that_the_checkpoint_lacks_changes_nothing(tmp_path):
    tiny.save_model(tmp_path)
    assert scores(tmp_path, SAVED["newer"], hf_overrides={"rope_scaling": None}) == scores(tmp_path, SAVED["newer"])


def test_a_type_that_is_edited_in_place_under_its_other_name(tmp_path):
    tiny.save_model(tmp_path)
    linear = {"rope_type": "linear", "factor": 2.0} | THETA
    edit = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 175}
    found = scores(
        tmp_path, {"rope_parameters": linear}, hf_overrides=lambda config: config.rope_parameters.update(edit)
    )
    assert found == scores(tmp_path, {"rope_parameters": YARN | THETA})


LINEAR, LOCAL = {"rope_type": "linear", "factor": 8.0}, {"rope_type": "default", "rope_theta": 20.0}
SAVED_BY_TYPE = {
    "newer": {"rope_parameters": {"full_attention": LINEAR | THETA, "sliding_attention": LOCAL}},
    "older": {"rope_scaling": LINEAR, "rope_local_base_freq": 20.0, **THETA},
}


@pytest.mark.parametrize("spelling", SAVED_BY_TYPE)
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_parameters": YARN}, YARN | THETA),
        ({"rope_parameters": {"full_attention": YARN}}, YARN | THETA),
        ({"rope_theta": 50.0}, LINEAR | {"rope_theta": 50.0}),
    ],
)
def test_sliding_layers_keep_their_own(tmp_path, spelling, overrides, meant):
    families.save(tmp_path, "gemma3_text", **gemma.GEMMA3)
    found = scores(tmp_path, SAVED_BY_TYPE[spelling], hf_overrides=overrides)
    assert found == scores(tmp_path, {"rope_parameters": {"full_attention": meant, "sliding_attention": LOCAL}})
    assert found != scores(tmp_path, SAVED_BY_TYPE[spelling])


def test_a_text_model_keeps_nothing_of_the_scaling_that_is_replaced(tmp_path):
    saved = {"text_config": {"rope_parameters": YARN | THETA | {"attention_factor": 1.7}}}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    config = read_config(tmp_path, EngineArgs(model=str(tmp_path), hf_overrides={"rope_parameters": LINEAR}))
    assert config["text_config"] == {"rope_parameters": LINEAR | THETA}


def test_ranks_run_the_config_that_their_caller_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SAVED["older"]))
    args = EngineArgs(model=str(tmp_path), hf_overrides=lambda config: delattr(config, "rope_scaling"))
    config = read_config(tmp_path, args)
    assert config["rope_scaling"] == {"rope_type": "default"}
    assert read_config(tmp_path, replace(args, hf_overrides=WholeConfig(config))) == config
