"""Steering, attention maps, latent steps, guidance and unembedding, against Transformers with hooks."""

import contextlib
import copy
import math
import re

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

from spanwise import LLM, PoolingParams, SamplingParams, Steering
from spanwise.runner import edit_slots
from spanwise.runner.forward_cache import ForwardCache
from tests.models.test_families import FAMILIES
from tests.models.test_prithvi import PIXELS
from tests.models.test_qwen3_5 import save_with_memory
from tests.support import encoders, families, gemma, quantised, scenes, tiny
from tests.support.adapters import save_adapter, save_trained
from tests.support.tiny import (
    WIDTH,
    greedy,
    held_blocks,
    load,
    prompt_scores,
    random_ids,
    reference_greedy,
    reference_scores,
    run,
    seeded,
    tokens,
    trace,
)

IDS, OTHER = random_ids(37), random_ids(21, seed=1)
VECTORS = torch.randn(40, WIDTH, generator=torch.Generator().manual_seed(0))
VECTOR, CLOSE = VECTORS[0], {"atol": 5e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def eager(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)


@contextlib.contextmanager
def hooked(module, edit):
    """`edit` changes the module's input, `[positions, hidden size]`, in place."""

    def hook(_, arguments):
        edit((x := arguments[0].clone())[0])
        return x, *arguments[1:]

    with module.register_forward_pre_hook(hook):
        yield


def projected_out(x, vector, share=1.0):
    x -= share * (x @ vector / (vector @ vector))[:, None] * vector


def rows_of(model, ids):
    return model.get_input_embeddings()(torch.tensor(ids))


EDITS = {
    "add": ({"scale": 2}, lambda x: x.add_(2 * VECTOR)),
    "project out": ({"mode": "project_out", "scale": 0.7}, lambda x: projected_out(x, VECTOR, 0.7)),
    "prompt": ({"positions": "prompt"}, lambda x: x[:37].add_(VECTOR)),
    "output": ({"positions": "output", "scale": 3}, lambda x: x[37:].add_(3 * VECTOR)),
    "listed": (
        {"positions": [-1, 38, 20], "mode": "replace"},
        lambda x: [x[at : at + 1].copy_(VECTOR) for at in (20, 36, 38)],
    ),
    "a row each": (
        {"vector": VECTORS[:38], "mode": "replace", "scale": 2},
        lambda x: x[:38].copy_(2 * VECTORS[: min(38, len(x))]),
    ),
    "listed rows": (
        {"vector": VECTORS[:2], "positions": [9, 2]},
        lambda x: x.index_add_(0, torch.tensor([9, 2]), VECTORS[:2]),
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_steering_equals_a_hook(folder, reference, name):
    options, edit = EDITS[name]
    with hooked(reference.model.layers[1], edit):
        scores, expected = reference_scores(reference, IDS), reference_greedy(reference, IDS, 6)
    params = greedy(6, prompt_logprobs=0, steering=[Steering(**{"vector": VECTOR, "layer": 1} | options)])
    steered, plain = load(folder, max_num_batched_tokens=16).generate([IDS, IDS], [params, greedy(6)], use_tqdm=False)
    assert prompt_scores(steered) == pytest.approx(scores, abs=5e-4)
    assert tokens(steered) == expected != tokens(plain) == reference_greedy(reference, IDS, 6)


def test_edits_apply_in_order_and_are_read_back_at_their_layer(llm):
    def states(*steering):
        return (
            run(llm, IDS, greedy(0, hidden_states="all", hidden_layers=[1, 2], steering=steering))
            .outputs[0]
            .hidden_states
        )

    plain, add, remove = states(), Steering(VECTOR, 1), Steering(VECTOR, 1, mode="project_out")
    assert_close(states(add, remove)[0] @ VECTOR, torch.zeros(37), atol=1e-3, rtol=0)
    assert_close(states(remove, add)[0] @ VECTOR, (VECTOR @ VECTOR).expand(37))
    assert torch.equal(states(Steering(VECTOR, -1))[1], plain[1] + VECTOR)
    patched = run(
        llm, random_ids(37, 5), greedy(0, hidden_states="all", steering=Steering(plain[0], 1, mode="replace"))
    )
    assert torch.equal(patched.outputs[0].hidden_states, plain[1])


def test_what_comes_before_an_edit_is_shared_and_nothing_after(llm):
    def cached(*arguments, **options):
        return run(llm, ids, greedy(1, steering=[Steering(*arguments, **options)])).num_cached_tokens

    run(llm, ids := random_ids(70), greedy(1))
    assert cached(VECTOR, 1, positions="output") == 64
    assert [cached(VECTOR, 1, positions=[35]) for _ in range(2)] == [32, 64]
    for changed in ({"scale": 2}, {"mode": "replace"}, {"mode": "project_out"}, {"positions": [36]}):
        assert cached(VECTOR, 1, **{"positions": [35]} | changed) == 32
    assert cached(VECTOR, 0, positions=[35]) == cached(VECTORS[1], 1, positions=[35]) == 32


@pytest.mark.native
def test_an_edit_within_an_image_that_attends_both_ways_is_part_of_its_earlier_blocks(tmp_path):
    width = gemma.save_with_images(tmp_path, "gemma3")[0].config.text_config.hidden_size
    chat = [{"role": "user", "content": [{"type": "image", "image": Image.effect_noise((20, 20), 60)}, "Is it a cat?"]}]

    def answer(**options):
        return llm.chat(chat, greedy(2, logprobs=0, **options), use_tqdm=False)[0]

    llm = load(tmp_path)
    plain = answer()
    rows = [at for at, token in enumerate(plain.prompt_token_ids) if token is None]
    assert rows[0] < 16 <= rows[-1]
    steered = answer(steering=Steering(torch.linspace(-30, 30, width), 0, positions=rows[-1:]))
    assert (steered.num_cached_tokens, trace(answer())) == (0, trace(plain))


def test_a_vector_may_be_a_list_of_tensors():
    rows = [VECTORS[0].bfloat16(), VECTORS[1].clone().requires_grad_()]
    assert np.array_equal(Steering(rows, 0).vector, torch.stack([VECTORS[0].bfloat16().float(), VECTORS[1]]))


def test_truncation_leaves_room_for_latent_steps(folder):
    result = run(load(folder, max_model_len=32), IDS, greedy(4, latent_steps=3, truncate_prompt_tokens=-1))
    assert (result.prompt_token_ids, len(tokens(result))) == (IDS[-25:], 4)


@pytest.mark.native
def test_new_vectors_record_nothing_and_may_outnumber_the_slots(folder, monkeypatch):
    monkeypatch.setattr(edit_slots, "MIN_SLOTS", 4)
    llm, record, recorded = load(folder, enable_prefix_caching=False), ForwardCache._record, []
    monkeypatch.setattr(ForwardCache, "_record", lambda *own: recorded.append(own[2]) or record(*own))
    params = [greedy(3, logprobs=0, steering=[Steering(vector, 1)]) for vector in VECTORS[:12]]
    alone = [trace(run(llm, OTHER, own)) for own in params]
    assert len(recorded) == 1
    assert list(map(trace, llm.generate([OTHER] * 12, params, use_tqdm=False))) == alone


@pytest.mark.parametrize("model_impl", ["spanwise", "transformers"])
def test_a_control_vector_edits_each_blocks_output(folder, reference, tmp_path, model_impl):
    writer = gguf.GGUFWriter(path := tmp_path / "vector.gguf", "controlvector")
    writer.add_tensor("direction.1", VECTOR.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    with reference.model.layers[1].register_forward_hook(lambda _, __, output: output - 2 * VECTOR):
        expected = reference_scores(reference, IDS)
    params = greedy(0, prompt_logprobs=0, steering=Steering.load(path, scale=-2))
    assert prompt_scores(run(load(folder, model_impl=model_impl), IDS, params)) == pytest.approx(expected, abs=5e-4)
    with pytest.raises(ValueError, match=r"no direction for layer 1: choose layers among \[2\]"):
        Steering.load(path, layers=[1])
    with pytest.raises(ValueError, match="cannot be read as a GGUF"):
        Steering.load(folder / "config.json")


def save_family(folder, name):
    """Gives the model, the layers that attend, and the engine's options."""
    if name == "qwen3_5":
        return save_with_memory(folder, "qwen3_5_text"), [1], {}
    if name == "gemma4":
        return gemma.save_text(folder, "E2B"), list(range(5)), {}
    if name == "gpt_oss":
        return quantised.save_gpt_oss(folder), [0, 1], {}
    if name == "fallback":
        return families.save(folder, "gemma2", head_dim=16, sliding_window=11, attn_logit_softcapping=0.5), [0, 1], {}
    if name == "two ranks":
        return families.save(folder, "qwen3", **FAMILIES["qwen3"]), [0, 1], {"tensor_parallel_size": 2}
    return families.save(folder, name, **FAMILIES[name]), [0, 1], {}


@pytest.mark.parametrize("name", ["mistral", "gpt2", "qwen3_5", "gemma4", "gpt_oss", "fallback", "two ranks"])
def test_each_kind_of_decoder_is_steered_mapped_and_unembedded(tmp_path, on_threads, name):
    model, layers, options = save_family(tmp_path, name)
    body, vector = model.base_model, torch.randn(96) * model.get_input_embeddings().weight.std()
    blocks, norm = (body.h, body.ln_f) if name == "gpt2" else (body.layers, body.norm)
    params = greedy(
        3, hidden_states="all", hidden_layers=[0, -1], attention_layers=layers, steering=[Steering(vector, 1)]
    )
    with families.start(tmp_path, **options) as llm:
        (output,) = run(llm, IDS, params).outputs
        with hooked(blocks[1], lambda x: x.add_(vector)):
            expected = model(torch.tensor([IDS + output.token_ids[:-1]]), output_attentions=True, use_cache=False)
        assert_close(output.attentions, torch.cat([own for own in expected.attentions if own is not None]), **CLOSE)
        assert_close(llm.unembed(output.hidden_states[1]), expected.logits[0], **CLOSE)
        first = output.hidden_states[:1]
        assert_close(llm.unembed(first, norm=True), llm.unembed(norm(first)), **CLOSE)
        if name == "qwen3_5":
            with pytest.raises(ValueError, match=r"layer 0, which is recurrent and has no map: use \[1\]"):
                run(llm, IDS, greedy(attention_layers=[0]))


def test_the_last_rows_of_a_map_need_only_the_end_of_a_cached_prompt(llm):
    whole = run(llm, IDS, greedy(3, attention_layers=[1, 0])).outputs[0].attentions
    for count in (1, 4, 100):
        result = run(llm, IDS, greedy(3, attention_layers=[1, 0], attention_last=count))
        assert torch.equal(result.outputs[0].attentions, whole[:, :, -count:])
        assert result.num_cached_tokens == (32 if count < 100 else 0)


def test_adapters_have_maps_and_logits_of_their_own(llm, eager, tmp_path):
    saved = {"modules_to_save": ["input_layernorm", "lm_head"]}
    tuned = [save_adapter(eager, tmp_path / "lora"), save_trained(eager, tmp_path / "whole", **saved), (None, eager)]
    params = greedy(0, attention_layers=[1], hidden_states="last")
    results = llm.generate([IDS] * 3, params, lora_request=[adapter for adapter, _ in tuned], use_tqdm=False)
    for result, (adapter, model) in zip(results, tuned, strict=True):
        (model.get_base_model() if isinstance(model, peft.PeftModel) else model).set_attn_implementation("eager")
        (output,), expected = result.outputs, model(torch.tensor([IDS]), output_attentions=True)
        assert_close(output.attentions, expected.attentions[1], **CLOSE)
        assert_close(llm.unembed(output.hidden_states, lora_request=adapter), expected.logits[0, -1], **CLOSE)


@pytest.mark.parametrize("family", ["modernbert", "mpnet"])
def test_an_encoder_is_steered_and_gives_its_layers(tmp_path, family):
    model, vector = encoders.save(tmp_path, family, "sequence"), torch.randn(64)
    body, params = model.base_model, PoolingParams(hidden_layers=[0, -1], steering=[Steering(vector, 1)])
    with hooked((body.layers if family == "modernbert" else body.encoder.layer)[1], lambda x: x.add_(vector)):
        expected = model(torch.tensor([IDS]), output_hidden_states=True)
        states = torch.cat([expected.hidden_states[0], body(torch.tensor([IDS]))[0]])
    _, result = encoders.start(tmp_path).classify([OTHER, IDS], pooling_params=[None, params], use_tqdm=False)
    assert_close(result.outputs.hidden_states, states, **CLOSE)
    assert result.outputs.probs == pytest.approx(expected.logits[0].softmax(0).tolist(), abs=1e-4)


def test_prithvi_is_steered_and_gives_its_layers():
    llm, prompt = LLM(scenes.PRITHVI), {"multi_modal_data": {"pixel_values": PIXELS}}
    (plain,) = llm.encode(prompt, PoolingParams(hidden_layers=[1]), use_tqdm=False)
    vector = torch.randn(plain.outputs.hidden_states.shape[-1])
    (steered,) = llm.encode(prompt, PoolingParams(hidden_layers=[1], steering=[Steering(vector, 1)]), use_tqdm=False)
    assert torch.equal(steered.outputs.hidden_states, plain.outputs.hidden_states + vector)
    assert torch.equal(plain.outputs.data, llm.encode(prompt, use_tqdm=False)[0].outputs.data)
    assert not torch.allclose(steered.outputs.data, plain.outputs.data)


def soft_token(model, logits):
    values, ids = logits.topk(4)
    return values.softmax(0) @ model.get_input_embeddings().weight[ids]


@pytest.mark.parametrize("source", ["hidden", "soft", "function"])
def test_latent_steps_equal_a_loop_over_embeddings(llm, reference, source):
    def mix(state, logits):
        return state / 2 + soft_token(reference, logits)

    make = {"hidden": lambda state, _: state, "soft": lambda _, logits: soft_token(reference, logits), "function": mix}
    rows = rows_of(reference, IDS)
    for _ in range(3):
        state = reference.model(inputs_embeds=rows[None]).last_hidden_state[0, -1]
        rows = torch.cat([rows, make[source](state, reference.lm_head(state))[None]])
    options = {"latent_input": mix if source == "function" else source, "latent_top_k": 4 if source == "soft" else 10}
    result = run(llm, IDS, greedy(5, latent_steps=3, hidden_states="all", prompt_logprobs=0, **options))
    (expected,) = run(llm, {"prompt_embeds": rows}, greedy(5, hidden_states="all")).outputs
    assert (result.prompt_token_ids, tokens(result)) == (IDS, expected.token_ids)
    assert_close(result.outputs[0].hidden_states, expected.hidden_states, atol=2e-3, rtol=0)
    assert prompt_scores(result) == pytest.approx(reference_scores(reference, IDS), abs=5e-4)


def test_a_latent_function_ends_at_none_or_the_context_and_fails_alone(folder):
    llm, countdown = load(folder, max_model_len=48), iter(range(2))
    functions = [
        lambda state, _: None if next(countdown, None) is None else state,
        lambda state, _: state,
        lambda state, _: state[:3],
        lambda state, _: state * math.nan,
    ]
    results = llm.generate([IDS] * 4, [greedy(20, latent_input=own) for own in functions], use_tqdm=False)
    assert tokens(results[0]) == tokens(run(llm, IDS, greedy(20, latent_steps=2)))
    assert tokens(results[1]) == tokens(run(llm, IDS, greedy(20, latent_steps=10)))
    assert [len(tokens(result)) for result in results] == [9, 1, 0, 0]
    assert f"shape [{WIDTH}], not [3]" in results[2].outputs[0].stop_reason
    assert "latent_input's result holds NaN" in results[3].outputs[0].stop_reason


def guided_reference(model, negative, count=8, **options):
    options |= {} if negative is None else {"negative_prompt_ids": torch.tensor([negative])}
    generation = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "guidance_scale": 2.5}
    return model.generate(torch.tensor([IDS]), **generation, **options)[0, len(IDS) :].tolist()


@pytest.mark.parametrize("negative", [None, OTHER])
def test_guidance_equals_transformers(llm, reference, negative):
    for penalty in (1.0, 1.7):
        params = greedy(8, guidance_scale=2.5, negative_prompt=negative, repetition_penalty=penalty)
        expected = guided_reference(reference, negative, repetition_penalty=penalty)
        assert tokens(run(llm, IDS, params)) == expected != reference_greedy(reference, IDS, 8)
    with hooked(reference.model.layers[1], lambda x: x.add_(VECTOR)):
        expected = guided_reference(reference, negative)
    assert (
        tokens(run(llm, IDS, greedy(8, guidance_scale=2.5, negative_prompt=negative, steering=Steering(VECTOR, 1))))
        == expected
    )


def test_both_branches_run_in_each_step_and_may_be_any_prompt(llm, monkeypatch):
    def guided(negative):
        return trace(run(llm, IDS, greedy(8, logprobs=1, guidance_scale=2, negative_prompt=negative)))

    execute, runs = llm._engine.runner.execute, []
    monkeypatch.setattr(llm._engine.runner, "execute", lambda step: runs.append(len(step.runs)) or execute(step))
    expected = guided("A book")
    assert runs == [2] * 8
    assert guided(llm.embed_tokens("A book")) == guided({"parts": ["A book"]}) == expected
    chat = [{"role": "user", "content": "No"}]
    (result,) = llm.chat(chat, greedy(8, guidance_scale=0, negative_prompt=chat * 2), chat_template="{{ messages }}")
    assert tokens(result) == tokens(llm.chat(chat * 2, greedy(8), chat_template="{{ messages }}")[0])


@pytest.mark.native
@pytest.mark.parametrize(
    "options",
    [
        {"max_num_seqs": 1},
        {"max_num_seqs": 3, "max_num_batched_tokens": 5},
        {"num_gpu_blocks_override": 3, "max_model_len": 48},
        {
            "num_gpu_blocks_override": 3,
            "max_model_len": 48,
            "enable_prefix_caching": False,
            "max_num_batched_tokens": 9,
        },
    ],
    ids=str,
)
def test_guidance_needs_room_for_only_one_branch(llm, folder, options):
    guided = {"guidance_scale": 2, "negative_prompt": OTHER, "logprobs": 0}
    params = [
        seeded(5, n=3, **guided),
        greedy(5, use_beam_search=True, n=2, **guided),
        greedy(5, latent_steps=2, **guided),
    ]
    cramped = load(folder, **options)
    expected = [trace(run(llm, IDS, own)) for own in params]
    assert list(map(trace, cramped.generate([IDS] * 3, params, use_tqdm=False))) == expected
    assert held_blocks(cramped) == len(cramped._engine.scheduler.queue) == len(cramped._engine.scheduler.parked) == 0


def test_an_aborted_request_frees_both_branches(folder):
    engine = load(folder, max_num_batched_tokens=40)._engine
    params = greedy(8, guidance_scale=2, negative_prompt=random_ids(200))
    engine.add(engine.input_processor.request("guided", IDS, params))
    engine.step()
    assert engine.scheduler.parked
    assert engine.abort("guided").outputs[0].finish_reason == "abort"
    assert engine.scheduler.pool.held == len(engine.scheduler.queue) == len(engine.scheduler.parked) == 0


def test_the_callers_vector_may_change_afterwards(llm):
    steering = Steering(vector := VECTOR.clone().numpy(), 1)
    expected = trace(run(llm, IDS, params := greedy(logprobs=0, steering=[steering])))
    vector[:] = 0
    assert trace(run(llm, IDS, copy.deepcopy(params))) == expected
    assert "Steering(vector of shape [72], layer=1" in repr(params)
    assert "negative_prompt=tensor" in repr(SamplingParams(guidance_scale=2, negative_prompt=VECTORS))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda: {"steering": [Steering(VECTOR, 3)]}, "steering's layer must be an integer from -3 to 2, not 3"),
        (lambda: {"steering": [Steering(VECTOR[:5], 0)]}, "width of 5, and the model's is 72"),
        (lambda: {"steering": [Steering(VECTOR * math.nan, 0)]}, "steering's vector holds NaN"),
        (lambda: {"steering": [Steering(VECTOR, 0, math.inf)]}, "steering's scale"),
        (lambda: {"steering": [Steering(VECTOR * 0, 0, mode="project_out")]}, "vector of zeros"),
        (lambda: {"steering": [Steering(VECTOR, 0, mode="clamp")]}, "steering's mode"),
        (lambda: {"steering": [Steering(VECTOR, 0, positions=[45])]}, "positions must be an integer from -37 to 44"),
        (lambda: {"steering": [Steering(VECTOR, 0, positions=[36, -1])]}, "positions name one position twice"),
        (lambda: {"steering": [Steering(VECTOR, 0, positions="last")]}, "steering's positions"),
        (lambda: {"steering": [Steering(VECTORS[:3], 0, positions=[1, 2])]}, "has 3 rows, and it lists 2 positions"),
        (lambda: {"steering": [Steering(VECTORS[:3], 0)]}, "has 3 rows, and 'all' has from 37 to 45 positions"),
        (lambda: {"steering": [Steering(np.ones((2, 2, 72)), 0)]}, "of shape [hidden size] or"),
        (lambda: {"steering": [VECTOR]}, "a list of Steering objects"),
        (lambda: {"steering": [Steering(VECTOR, 0)] * 1025}, "at most 1024"),
        (lambda: {"attention_layers": [2]}, "attention_layers must be an integer from -2 to 1"),
        (lambda: {"attention_layers": []}, "attention_layers lists 0 layers: list from 1 to 256"),
        (lambda: {"attention_layers": [0] * 200, "max_tokens": 600}, "attention_layers would give up to"),
        (lambda: {"attention_last": 1}, "attention_last needs attention_layers"),
        (lambda: {"latent_steps": 663}, "latent_steps is 663, and the prompt leaves room for 662"),
        (lambda: {"latent_input": "soft"}, "needs latent_steps"),
        (lambda: {"latent_steps": 1, "latent_input": "hard"}, "latent_input must be"),
        (lambda: {"latent_steps": 1, "latent_top_k": 3}, "latent_top_k applies only"),
        (lambda: {"negative_prompt": "No"}, "negative_prompt needs guidance_scale"),
        (lambda: {"guidance_scale": math.nan}, "guidance_scale must be a number"),
        (lambda: {"guidance_scale": 2, "negative_prompt": [999]}, "negative_prompt cannot be used"),
    ],
)
def test_bad_input_is_refused_by_name(llm, options, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        run(llm, IDS, greedy(**options()))


def test_bad_states_and_pooling_params_are_refused_by_name(llm):
    for states, cause in (VECTOR[:5], r"shape \[\.\.\., 72\], not \[5\]"), (VECTOR * math.nan, "states holds NaN"):
        with pytest.raises(ValueError, match=cause):
            llm.unembed(states)
    assert llm.unembed(VECTORS[:0]).shape == (0, tiny.VOCABULARY)
    with pytest.raises(ValueError, match="hidden_layers must be an integer from -3 to 2"):
        llm.encode([IDS], PoolingParams(hidden_layers=[3]))
    with pytest.raises(ValueError, match="this request generates nothing"):
        llm.encode([IDS], PoolingParams(steering=[Steering(VECTOR, 0, positions="output")]))
    with pytest.raises(ValueError, match="score gives no hidden states: leave hidden_layers out"):
        llm.score("a", "b", pooling_params=PoolingParams(hidden_layers=[0]))
