"""Where a checkpoint's end tokens come from."""

import pytest

from spanwise.loading.generation_config import read_generation_config
from spanwise.options import EngineArgs


@pytest.mark.parametrize(
    ("outer", "expected"), [({}, (7,)), ({"eos_token_id": None}, (7,)), ({"eos_token_id": 0}, (0,))]
)
def test_a_multimodal_config_may_list_them_for_its_text_model_alone(tmp_path, outer, expected):
    config = {"text_config": {"eos_token_id": 7}} | outer
    assert read_generation_config(tmp_path, config, EngineArgs(model=str(tmp_path))).eos_ids == expected
