import json
import math
import re

import numpy as np
import pytest
import torch
import transformers

from spanwise import LoRARequest
from tests.support import tiny
from tests.support.tiny import BOS, STORY, WIDTH, greedy, load, random_ids, reference_greedy, run, seeded, tokens, trace

IDS = random_ids(40)
HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "The weather?"}]


def test_every_form_gives_the_same_result_in_one_batch(llm, tokenizer, reference):
    ids, rows = tokenizer.encode(STORY), llm.embed_tokens(STORY)
    assert torch.equal(rows, reference.get_input_embeddings()(torch.tensor(ids)))
    mask = [position % 3 == 0 for position in range(len(ids))]
    unused = torch.where(torch.tensor(mask)[:, None], math.nan, rows)
    forms = [
        STORY,
        ids,
        np.array(ids),
        rows,
        {"prompt": STORY},
        {"prompt_token_ids": torch.tensor(ids)},
        {"prompt_embeds": rows[None].double().requires_grad_()},
        {"prompt_embeds": rows.T.contiguous().T.numpy()},
        {"prompt_embeds": unused, "prompt_token_ids": np.where(mask, ids, -1), "prompt_is_token_ids": mask},
        {"parts": ["The keeper", rows[3:6], ids[6:], ""]},
    ]
    results = llm.generate(forms, greedy())
    assert [tokens(result) for result in results] == [reference_greedy(reference, ids, 8)] * len(forms)
    assert (results[0].prompt, results[0].prompt_token_ids) == (STORY, ids)
    assert (results[3].prompt, results[3].prompt_token_ids) == (None, [None] * len(ids))
    assert results[-1].prompt_token_ids == [*ids[:3], None, None, None, *ids[6:]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_arbitrary_embeddings_equal_the_reference(llm, reference, dtype):
    rows = torch.randn(20, WIDTH, generator=torch.Generator().manual_seed(0)).to(dtype)
    (result,) = llm.generate(prompt_embeds=rows, sampling_params=greedy(1, hidden_states="all"))
    expected = reference.model(inputs_embeds=rows.float()[None]).last_hidden_state[0]
    torch.testing.assert_close(result.outputs[0].hidden_states, expected, atol=1e-4, rtol=1e-4)


def test_the_keywords_take_one_prompt_or_many(llm):
    expected = [tokens(result) for result in llm.generate([IDS, IDS[:5]], greedy())]
    rows = llm.embed_tokens(IDS)
    for keywords in ({"prompt_embeds": [rows, rows[:5]]}, {"prompt_token_ids": [IDS, IDS[:5]]}):
        assert [tokens(result) for result in llm.generate(sampling_params=greedy(), **keywords)] == expected
    assert llm.generate([]) == []
    with pytest.raises(ValueError, match="exactly one"):
        llm.generate("text", prompt_embeds=rows)


def test_embeddings_are_copied_on_entry(llm):
    rows = llm.embed_tokens(random_ids(300))

    def scribble(output_ids, logits):
        rows.zero_()
        return logits

    _, result = llm.generate([IDS, {"prompt_embeds": rows}], [greedy(logits_processors=[scribble]), greedy()])
    assert tokens(result) == tokens(run(llm, random_ids(300), greedy()))


def test_embeddings_are_cached_by_their_values(llm):
    rows = llm.embed_tokens(IDS)
    nudged = rows.clone()
    nudged[20, 0] += 1e-3
    prompts = [rows, rows, nudged, IDS, {"prompt_embeds": rows, "cache_salt": "tenant"}]
    assert [run(llm, prompt, greedy()).num_cached_tokens for prompt in prompts] == [0, 32, 16, 0, 0]
    assert run(llm, rows, greedy(skip_reading_prefix_cache=True)).num_cached_tokens == 0
    assert llm.reset_prefix_cache()
    assert run(llm, rows, greedy()).num_cached_tokens == 0


def test_truncation_equals_the_prompt_cut_by_hand(llm):
    rows = llm.embed_tokens(IDS)
    parts = {"parts": [IDS[:10], rows[10:30], IDS[30:]]}
    assert trace(run(llm, parts, seeded(truncate_prompt_tokens=15))) == trace(run(llm, IDS[-15:], seeded()))
    options = {"truncate_prompt_tokens": 3, "truncation_side": "right"}
    assert run(llm, IDS, greedy(), tokenization_kwargs=options).prompt_token_ids == IDS[:3]
    assert len(run(llm, IDS * 20, greedy(8, truncate_prompt_tokens=-1)).prompt_token_ids) == 700 - 8


def test_special_tokens_are_added_once_and_can_be_left_out(llm):
    assert run(llm, {"parts": ["a", "b"]}, greedy(0)).prompt_token_ids.count(BOS) == 1
    assert BOS not in run(llm, "a", greedy(0), tokenization_kwargs={"add_special_tokens": False}).prompt_token_ids
    assert len(llm.embed_tokens("a")) == len(llm.embed_tokens("a", add_special_tokens=False)) + 1


@pytest.mark.parametrize(
    ("prompt", "named"),
    [
        ({"prompt_token_ids": []}, "empty"),
        ({"parts": []}, "empty"),
        ([5] * 700, "max_model_len is 700"),
        ([tiny.VOCABULARY], "vocabulary"),
        ([-1], "vocabulary"),
        ([1, 2.0], "integer"),
        ([True], "integer"),
        ("\ud800", "surrogate"),
        (None, "cannot be read"),
        ({"prompt": 5}, "string"),
        ({"promt": "a"}, "promt"),
        ({"prompt": "a", "cache_salt": 1}, "cache_salt"),
        ({"prompt": "a", "multi_modal_data": {"image": object()}}, "multi_modal_data"),
        ({"parts": "text"}, "parts"),
        ({"parts": ["a", object()]}, "parts"),
        ({"parts": ["a", torch.zeros(2, 3)]}, "shape"),
        ({"prompt_embeds": torch.zeros(4, WIDTH + 1)}, "[tokens, 72]"),
        ({"prompt_embeds": torch.zeros(WIDTH)}, "shape"),
        ({"prompt_embeds": torch.zeros(2, 4, WIDTH)}, "shape"),
        ({"prompt_embeds": torch.zeros(0, WIDTH)}, "at least one"),
        ({"prompt_embeds": torch.zeros(1, WIDTH).expand(10**9, WIDTH)}, "too long"),
        ({"prompt_embeds": torch.zeros(4, WIDTH, dtype=torch.int64)}, "floats"),
        ({"prompt_embeds": torch.eye(WIDTH).to_sparse()}, "dense"),
        ({"prompt_embeds": torch.full((4, WIDTH), math.nan)}, "NaN"),
        ({"prompt_embeds": torch.full((4, WIDTH), 1e300, dtype=torch.float64)}, "too large"),
        ({"prompt_embeds": torch.zeros(1, WIDTH), "prompt_token_ids": [1]}, "prompt_is_token_ids"),
        ({"prompt_embeds": torch.zeros(2, WIDTH), "prompt_token_ids": [1], "prompt_is_token_ids": [True]}, "lengths"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_runs(llm, prompt, named):
    with pytest.raises(ValueError, match="Prompt 1: .*" + re.escape(named)):
        llm.generate([IDS, prompt], greedy())
    assert run(llm, IDS, greedy()).num_cached_tokens == 0


def test_an_empty_text_is_refused_even_where_it_would_get_a_special_token(llm):
    with pytest.raises(ValueError, match="empty"):
        llm.generate("")


def test_mismatched_or_unsupported_arguments(llm):
    with pytest.raises(ValueError, match="2 items for 1 prompts"):
        llm.generate("a", [greedy(), greedy()])
    with pytest.raises(ValueError, match="is not a folder"):
        llm.generate("a", lora_request=LoRARequest("tuned", 1, "./absent"))


def test_without_a_tokenizer_ids_and_embeddings_work_and_text_is_refused(folder, llm):
    bare = load(folder, skip_tokenizer_init=True)
    expected = tokens(run(llm, IDS, greedy()))
    output = run(bare, bare.embed_tokens(IDS), greedy(stop_token_ids=[expected[1]], logprobs=1)).outputs[0]
    assert (output.token_ids, output.text, output.stop_reason) == (expected[:2], "", expected[1])
    for refused in (
        lambda: bare.generate("text"),
        lambda: bare.chat(HELLO),
        lambda: bare.generate(IDS, greedy(stop="a")),
        lambda: bare.generate(IDS, greedy(bad_words=["a"])),
        bare.get_tokenizer,
    ):
        with pytest.raises(ValueError, match="skip_tokenizer_init"):
            refused()


@pytest.mark.parametrize(
    "options", [{"add_generation_prompt": True}, {"add_generation_prompt": False, "continue_final_message": True}]
)
def test_chat_gives_the_reference_ids_with_one_bos(llm, tokenizer, options):
    expected = tokenizer.apply_chat_template(HELLO, **options)["input_ids"]
    assert expected.count(BOS) == 1
    assert [result.prompt_token_ids for result in llm.chat([HELLO, HELLO], greedy(1), **options)] == [expected] * 2


@pytest.mark.parametrize(
    "template", [tiny.TEMPLATE, tiny.TEMPLATE.replace("content", "content | trim")], ids=["kept", "trimmed"]
)
@pytest.mark.parametrize("opening", ["<", "s", "", "It is "])
def test_a_continued_message_is_cut_where_it_ends(llm, tokenizer, template, opening):
    messages = [*HELLO, {"role": "assistant", "content": opening}]
    options = {"chat_template": template, "continue_final_message": True, "add_generation_prompt": False}
    assert llm.chat(messages, greedy(0), **options)[0].prompt == tokenizer.apply_chat_template(
        messages, tokenize=False, **options
    )


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_llama_2_tokenizers_follow_their_settings(folder, tmp_path, settings):
    tiny.save_tokenizer(tmp_path, tiny.sentencepiece_tokenizer())
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizer", **settings}))
    ours, theirs = (
        load(folder, tokenizer=tmp_path).get_tokenizer(),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    for text in ("a</s>b", " a b", "<s>a 水"):
        assert ours.encode(text) == theirs.encode(text)


def test_templates_render_as_in_transformers(llm, tokenizer):
    template = (
        "{% for m in messages %}\n  {% if loop.index > 1 %}{% break %}{% endif %}\n"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}{{ tools | tojson(indent=1) }}{{ mood }}"
    )
    options = {"chat_template": template, "tools": [{"type": "function", "function": {"name": "<é>"}}]}
    expected = tokenizer.apply_chat_template(HELLO, tokenize=False, mood="calm", **options)
    assert llm.get_tokenizer().apply_chat_template(HELLO, tokenize=False, mood="calm", **options) == expected
    (result,) = llm.chat(HELLO[:1], greedy(0), chat_template_kwargs={"mood": "calm"}, **options)
    assert result.prompt == expected


def test_embeddings_are_spliced_into_a_message(llm):
    rows = llm.embed_tokens(" keeper", add_special_tokens=False)
    content = [{"type": "text", "text": "The"}, {"type": "prompt_embeds", "data": rows}, "."]
    spliced, plain = llm.chat([[{"role": "user", "content": value}] for value in (content, "The keeper.")], greedy())
    assert tokens(spliced) == tokens(plain)
    assert spliced.prompt_token_ids.count(None) == len(rows)


@pytest.mark.parametrize(
    ("messages", "options", "named"),
    [
        ([], {}, "empty"),
        ("hello", {}, "messages"),
        ([{"content": "a"}], {}, "role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
        (HELLO, {"continue_final_message": True}, "add_generation_prompt"),
        (HELLO, {"chat_template": "{% if %}"}, "not valid Jinja"),
        (HELLO, {"chat_template": "{{ raise_exception('no system role') }}"}, "no system role"),
        (HELLO, {"chat_template": "{{ messages.__class__.__name__ }}"}, "unsafe"),
        (HELLO, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ],
)
def test_bad_conversations(llm, messages, options, named):
    with pytest.raises(ValueError, match=named):
        llm.chat(messages, **options)


def test_the_tokenizer_answers_as_the_reference_does(llm, tokenizer):
    ours, text = llm.get_tokenizer(), "太阳系 and the keeper</s>"
    ids = tokenizer.encode(text)
    for ask in (
        lambda t: t.encode(text * 200),
        lambda t: t(text, truncation=True, max_length=3).input_ids,
        lambda t: t.encode(text, add_special_tokens=False, return_tensors="pt").tolist(),
        lambda t: (t(text).input_ids, t([text, "a"])["attention_mask"]),
        lambda t: (t.decode(ids), t.decode(ids[3]), t.batch_decode(torch.tensor([ids]), skip_special_tokens=True)),
        lambda t: (t.tokenize(text), t.convert_ids_to_tokens(ids), t.convert_tokens_to_ids(["a", "</s>"])),
        lambda t: (t.eos_token_id, t.bos_token, t.pad_token_id, len(t), t.vocab_size, t.get_vocab()),
        lambda t: t.apply_chat_template([HELLO, HELLO], tokenize=False, add_generation_prompt=True),
    ):
        assert ask(ours) == ask(tokenizer)
