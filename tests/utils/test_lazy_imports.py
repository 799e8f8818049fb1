"""Results are tensors to callers, and yet PyTorch is imported only when one is read."""

import copy
import dataclasses
import pickle
import subprocess
import sys
import typing

import numpy as np
import torch

from spanwise import LLM, CompletionOutput, EmbedsPrompt, PoolingOutput
from spanwise.utils.deferred_tensors import deferred_tensor

SCRIPT = """
import sys
import numpy as np
import spanwise.inputs, spanwise.prompts.tokenizers.glm
from spanwise.outputs import PoolingOutput
from spanwise.prompts.media.wire import decode_tensor
from spanwise.prompts.parser import PromptParser, TokenizeOptions
from spanwise.utils.deferred_tensors import deferred_tensor

prompt = PromptParser("model", None, 8, 2, 8).parse(decode_tensor("field", [[1, 2]]), TokenizeOptions(), 1)
assert len(prompt) == 1 and PoolingOutput(deferred_tensor(np.ones(2, np.float32))).array.tolist() == [1, 1]
print(sorted({"torch", "ml_dtypes", "PIL", "jinja2", "asyncio", "aiohttp", "sentencepiece"} & set(sys.modules)))
"""


def test_prompts_and_outputs_import_no_slow_library():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True) == "[]\n"


def test_a_deferred_field_is_a_tensor_however_it_is_reached():
    copiers = [
        lambda same: same,
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
        lambda o: pickle.loads(pickle.dumps(o)),
    ]
    for copier in copiers:
        output = copier(PoolingOutput(deferred_tensor(np.ones(2, np.float32))))
        assert type(output.array) is np.ndarray
        assert repr(output) == "PoolingOutput(data=tensor([1., 1.]))"
        assert output.data is output.data
        assert output.array.tolist() == [1, 1]


def test_any_other_value_is_kept_as_it_was_given():
    output = CompletionOutput(0, "", [])
    assert output.hidden_states is output.hidden_states_array is None
    output.hidden_states = array = np.ones(2)
    assert output.hidden_states is array


def test_annotations_resolve():
    assert typing.get_type_hints(EmbedsPrompt)["prompt_embeds"] is torch.Tensor
    assert typing.get_type_hints(PoolingOutput)["data"] is torch.Tensor
    assert torch.Tensor in typing.get_args(typing.get_type_hints(LLM.generate)["prompts"])
