"""Arrays and tables of prompts."""

import numpy as np
import pytest
import torch

from tests.support.tiny import WIDTH, greedy, tokens

TEXTS = ["The keeper", "the stairs"]


def test_an_array_of_prompts_is_a_batch(llm):
    def generated(*prompts, **keywords):
        return [tokens(result) for result in llm.generate(*prompts, sampling_params=greedy(2), **keywords)]

    expected = generated(TEXTS)
    for batch in (np.array(TEXTS), np.array(TEXTS, object), iter(TEXTS)):
        assert generated(batch) == expected
    assert generated(np.array(TEXTS[0])) == expected[:1]

    ids = [[5, 6, 7], [8, 9, 10]]
    expected, rows = generated(ids), torch.stack([llm.embed_tokens(each) for each in ids])
    for batch in (np.array(ids), torch.tensor(ids), rows, rows.numpy()):
        assert generated(batch) == expected
    assert generated(prompt_embeds=rows) == expected
    with pytest.raises(ValueError, match="a prompt of its own"):
        generated({"prompt_embeds": torch.zeros(2, 3, WIDTH)})


def test_a_tables_column_is_a_batch_and_the_table_is_refused(llm):
    table = pytest.importorskip("pandas").DataFrame({"text": TEXTS}, index=[7, 3])
    assert [result.prompt for result in llm.generate(table["text"], greedy(1))] == TEXTS
    with pytest.raises(ValueError, match="one column"):
        llm.generate(table, greedy(1))
