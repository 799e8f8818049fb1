"""Replacing weights in a running engine, against a fresh load of the same weights. Also sleep and pauses."""

import asyncio
import copy
import gc
import math
import random
import re
import shutil
import threading
import weakref

import peft
import pytest
import torch
import transformers
from PIL import Image

from spanwise import LLM, AsyncLLM, EngineArgs, EngineAsleepError, PoolingParams, Steering
from spanwise.prompts.chat.conversation import Conversation
from spanwise.runner.forward_cache import ForwardCache
from spanwise.sampling_params import RequestOutputKind
from tests.loading.test_quantisation import save_quantised
from tests.models.test_families import FAMILIES
from tests.models.test_qwen3_5 import FAMILIES as HYBRIDS
from tests.support import encoders, families, gemma, gguf_files, quantised, qwen_vl, scenes, serving, tiny
from tests.support.adapters import save_trained
from tests.support.tiny import (
    greedy,
    load,
    random_ids,
    reference_greedy,
    reference_scores,
    run,
    seeded,
    tokens,
    trace,
)

IDS = random_ids(37)
PARAMS = greedy(4, prompt_logprobs=0, logprobs=0)
OTHERS = {"gpt_oss": quantised.GPT_OSS, "olmoe": {"num_experts": 4, "num_experts_per_tok": 2}}
KEY, NORM = "model.layers.1.self_attn.k_proj.weight", "model.norm.weight"


def moved(model, size=0.03):
    """A copy with every parameter changed."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * size)
    return model


def send_singly(llm, model):
    for item in model.state_dict().items():
        llm.load_weights([item])


def assert_equals_a_fresh_load(folder, model, result=lambda llm: trace(run(llm, IDS, PARAMS)), **options):
    """`model` was saved in `folder`. Its state dict is sent a tensor at a time."""
    with families.start(folder, **options) as llm:
        before = result(llm)
        send_singly(llm, model := moved(model))
        after = result(llm)
    model.save_pretrained(folder)
    with families.start(folder, **options) as fresh:
        assert after == result(fresh) != before


@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS, "gpt_oss", "gemma4 E2B", "gemma4 26B", "gpt_neox", "olmoe"])
def test_every_family_takes_all_its_tensors(tmp_path, family):
    if family.startswith("gemma4"):
        model = gemma.save_text(tmp_path, family.split()[1])
    else:
        model = families.save(tmp_path, family, **(FAMILIES | HYBRIDS | OTHERS).get(family, {}))
    assert_equals_a_fresh_load(tmp_path, model)


def test_a_stack_of_one_expert(tmp_path):
    sizes = {"num_local_experts": 1, "num_experts_per_tok": 1}
    assert_equals_a_fresh_load(tmp_path, families.save(tmp_path, "mixtral", **sizes))


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "gemma3", "E2B"])
def test_a_tower_takes_its_tensors_and_its_images_are_encoded_again(tmp_path, family):
    model = qwen_vl.save(tmp_path, family) if "qwen" in family else gemma.save_with_images(tmp_path, family)[0]
    chat = [{"role": "user", "content": [{"type": "image", "image": Image.effect_noise((20, 20), 60)}]}]
    options = {"skip_tokenizer_init": False, "max_num_batched_tokens": 128}
    assert_equals_a_fresh_load(tmp_path, model, lambda llm: trace(llm.chat(chat, PARAMS, use_tqdm=False)[0]), **options)


@pytest.mark.parametrize("family", ["mpnet", "modernbert", "nomic_bert"])
def test_an_encoder_takes_all_its_tensors(tmp_path, family):
    model = encoders.save(tmp_path, family, "none" if family == "nomic_bert" else "sequence", original_format=False)
    assert_equals_a_fresh_load(tmp_path, model, lambda llm: llm.encode([IDS], PoolingParams())[0].outputs.data.tolist())


@pytest.mark.parametrize(
    "options",
    [{"quantization": "int8"}, {"quantization": "int4"}, {"tensor_parallel_size": 2}, {"model_impl": "transformers"}],
    ids=str,
)
def test_quantised_sharded_and_fallback_matrices_are_replaced(tmp_path, on_threads, options):
    assert_equals_a_fresh_load(tmp_path, tiny.save_model(tmp_path, tie_word_embeddings=True, mlp_bias=True), **options)


@pytest.mark.parametrize("options", [{"dtype": "auto"}, {"dtype": "auto", "quantization": "int4"}], ids=str)
def test_one_part_of_a_fused_matrix_is_rounded_to_the_checkpoints_dtype_in_place(tmp_path, monkeypatch, options):
    model = tiny.save_model(tmp_path, torch.bfloat16)
    before = trace(run(llm := families.start(tmp_path, **options), IDS, PARAMS))
    with monkeypatch.context() as patch:
        if llm._engine.runner.loaded.kernels.has_native_formats:
            patch.delattr(ForwardCache, "_record")
        for name in (KEY, NORM, "model.layers.0.mlp.up_proj.weight"):
            weight = model.get_parameter(name)
            assert llm.load_weights({name: weight.mul_(1 + torch.rand_like(weight) / 50)}) == {name}
        after = trace(run(llm, IDS, PARAMS))
    model.bfloat16().save_pretrained(tmp_path / "new")
    assert after == trace(run(families.start(tmp_path / "new", **options), IDS, PARAMS)) != before


def test_float32_arithmetic_keeps_new_weights_unrounded(tmp_path):
    model = moved(tiny.save_model(tmp_path, torch.bfloat16))
    run(llm := families.start(tmp_path), IDS, PARAMS)
    llm.load_weights(model.named_parameters())
    assert families.scores(llm) == pytest.approx(reference_scores(model, families.IDS), abs=2e-4)


@pytest.mark.parametrize("kind", ["gptq", "gguf"])
def test_floats_replace_a_quantised_checkpoints_weights(tmp_path, reference, tokenizer, kind):
    if kind == "gptq":
        model, path = save_quantised(tmp_path, "gptq"), tmp_path
    else:
        model = tiny.save_model(tmp_path, hidden_size=96, intermediate_size=128)
        blocks = gguf_files.tensors_of(model, "llama", lambda name: gguf_files.TYPE.Q8_0)
        path = gguf_files.write_llama(tmp_path / "model.gguf", model, tokenizer, tensors=blocks)
    llm, name = families.start(path), "model.layers.1.self_attn.v_proj.weight"
    before = families.scores(llm)[1:]
    llm.load_weights({name: model.get_parameter(name).neg_()})
    found, expected = torch.tensor(families.scores(llm)[1:]), torch.tensor(reference_scores(model, families.IDS)[1:])
    assert (found - expected).norm() < (torch.tensor(before) - expected).norm() / 3


@pytest.mark.native
def test_adapters_and_the_self_draft_follow_the_new_weights(tmp_path):
    model = tiny.save_model(tmp_path, mlp_bias=True)
    options = {"use_dora": True, "target_modules": ["up_proj", "down_proj"], "modules_to_save": ["input_layernorm"]}
    adapter, _ = save_trained(model, tmp_path / "dora", **options)
    copies = []

    def result(llm):
        rows = llm._engine.speculator.proposer._runner._copy.registry.matrices[1]
        found = [trace(run(llm, IDS, PARAMS, lora_request=own)) for own in (adapter, None)]
        copies.append(rows.kernels.download(rows.kernels.lookup(rows.matrix, [0, 1])).tolist())
        return found

    assert_equals_a_fresh_load(tmp_path, model, result, speculative_config={"method": "self"})
    assert copies[0] != copies[1] == copies[2]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (("model.layers.9.mlp.up_proj.weight", torch.ones(3)), "has no tensor 'model.layers.9.mlp.up_proj.weight'"),
        ((f"ref_model.{NORM}", torch.ones(72)), f"has no tensor 'ref_model.{NORM}'"),
        ((f"base_model.model.{NORM}", torch.ones(72)), "after merge_and_unload"),
        ((KEY, torch.ones(72, 24)), f"{KEY} must have the shape [24, 72], not [72, 24]"),
        ((KEY, torch.full((24, 72), math.nan)), f"{KEY} holds NaN or infinity"),
        ((KEY, torch.full((24, 72), 1e6)), f"{KEY} holds 1e+06, which its format cannot hold"),
        ((KEY, torch.ones(24, 72, dtype=torch.int8)), f"{KEY} must be a tensor of floats"),
        ((NORM, torch.ones(72)), f"{NORM} and {NORM} are one tensor"),
        (KEY, "weights must be pairs of a name and a tensor"),
    ],
)
def test_a_refused_call_changes_nothing(folder, bad, cause):
    expected = trace(run(llm := load(folder, quantization="int8"), IDS, PARAMS))
    with pytest.raises(ValueError, match=re.escape(cause)):
        llm.load_weights([(NORM, torch.zeros(72)), bad])
    assert trace(again := run(llm, IDS, PARAMS)) == expected
    assert again.num_cached_tokens == 32


def test_a_generator_may_reuse_its_memory_and_wrap_its_names(llm, reference):
    model, staging = moved(reference, 0.1), torch.empty(tiny.VOCABULARY * tiny.WIDTH)

    def gathered():
        for name, weight in model.named_parameters():
            wrapped = "_fsdp_wrapped_module.module._orig_mod." + name.replace(".mlp.", "._fsdp_wrapped_module.mlp.")
            yield wrapped, staging[: weight.numel()].view(weight.shape).copy_(weight)

    llm.load_weights(gathered())
    assert tokens(run(llm, IDS, greedy(6))) == reference_greedy(model, IDS, 6)


def test_the_other_parts_of_a_fused_matrix_are_asked_for_if_the_checkpoint_is_gone(folder, reference, tmp_path):
    llm, model = load(shutil.copytree(folder, tmp_path / "copy")), moved(reference, 0.1)
    shutil.rmtree(tmp_path / "copy")
    llm.load_weights({KEY: model.get_parameter(KEY)})
    with pytest.raises(EngineAsleepError, match=r"2 tensors are missing, such as .*q_proj.* can no longer be read"):
        run(llm, IDS, PARAMS)
    send_singly(llm, model)
    assert tokens(run(llm, IDS, greedy(6))) == reference_greedy(model, IDS, 6)


@pytest.mark.native
@pytest.mark.parametrize("moment", ["open", "held", "being built", "asleep"])
def test_a_request_from_before_the_new_weights_has_its_adapter_fitted_to_them(folder, reference, tmp_path, moment):
    adapter, _ = save_trained(reference, tmp_path, use_dora=True)
    llm, weights = load(folder), moved(reference).state_dict()
    engine = llm._engine
    if moment == "held":
        engine.pause(freezes=False)
    if moment == "asleep":
        llm.load_weights(weights), llm.sleep(2)
    params = greedy(4, logprobs=0, guidance_scale=2, negative_prompt=IDS[:5], output_kind=RequestOutputKind.FINAL_ONLY)
    request = engine.input_processor.request("early", IDS, params, adapter=adapter)
    engine.add(*[request] * (moment != "being built"))
    llm.load_weights(weights), llm.wake_up(), engine.resume()
    engine.add(*[request] * (moment == "being built"))
    (found,) = [output for _ in range(4) for output in engine.step()]
    llm.reset_prefix_cache()
    assert trace(found) == trace(run(llm, IDS, params, lora_request=adapter))


def test_a_held_request_has_its_adapters_classifier_fitted_to_the_new_weights(tmp_path):
    model = families.save(tmp_path, "bert", transformers.AutoModelForSequenceClassification, num_labels=3)
    tuning = peft.LoraConfig(task_type="SEQ_CLS", r=3, target_modules=["query"])
    adapter, _ = save_trained(model, tmp_path / "adapter", config=tuning)
    with LLM(str(tmp_path), skip_tokenizer_init=True, dtype="float32") as llm:
        engine, prompt = llm._engine, {"prompt_token_ids": IDS}
        engine.add(engine.input_processor.pooling_request("early", prompt, None, adapter=adapter, task="classify"))
        llm.load_weights(moved(model, 0.2).state_dict())
        (early,), (later,) = engine.step(), llm.classify(prompt, lora_request=adapter, use_tqdm=False)
    assert early.outputs.data.tolist() == later.outputs.probs


def test_a_request_whose_adapter_is_gone_by_then_fails_alone(llm, reference, tmp_path):
    for name in "dora", "lora":  # only the first is fitted to the weights
        adapter, _ = save_trained(reference, tmp_path / "gone" / name, use_dora=name == "dora")
        llm.llm_engine.add_request(name, IDS, greedy(1), lora_request=adapter)
    shutil.rmtree(tmp_path / "gone")
    llm.load_weights(reference.state_dict())
    failed, plain = (output.outputs[0] for _ in range(2) for output in llm.llm_engine.step())
    assert (failed.finish_reason, "cannot be used" in failed.stop_reason, plain.finish_reason) == (
        "error",
        True,
        "length",
    )


@pytest.mark.native
@pytest.mark.parametrize("moment", ["held", "being built"])
def test_an_image_that_the_old_tower_encoded_reaches_no_later_request(tmp_path, moment):
    model, image = gemma.save_with_images(tmp_path, "gemma3")[0], Image.effect_noise((20, 20), 60)
    chat = Conversation([{"role": "user", "content": [{"type": "image", "image": image}, "The keeper climbed " * 9]}])
    llm, params = load(tmp_path), greedy(2, logprobs=0, output_kind=RequestOutputKind.FINAL_ONLY)
    run(llm, chat, params)
    engine = llm._engine
    if moment == "held":
        engine.pause(freezes=False)
    request = engine.input_processor.request("early", chat, params)
    llm.load_weights(moved(model).state_dict())
    engine.add(request), engine.resume()
    (early,) = [output for _ in iter(lambda: engine.has_work, False) for output in engine.step()]
    later = run(llm, chat, params)
    llm.reset_prefix_cache()
    assert trace(later) == trace(run(llm, chat, params))
    assert (trace(early) == trace(later)) == (moment == "held")


def test_a_tensor_that_was_folded_into_others_is_taken_only_unchanged():
    llm, saved = load(scenes.PRITHVI), torch.load(scenes.PRITHVI / "weights.pt")
    whole = saved.get("state_dict", saved)
    assert 0 < len(llm.load_weights(whole)) < len(whole)  # some are never read
    name, tensor = next(item for item in whole.items() if item[0].endswith("running_var"))
    assert llm.load_weights({name: tensor}) == {name}
    with pytest.raises(ValueError, match=f"{name} cannot be replaced"):
        llm.load_weights({name: tensor + 1})


@pytest.mark.parametrize(
    "options", [{}, {"tensor_parallel_size": 2}, {"speculative_config": {"method": "self"}}], ids=str
)
@pytest.mark.native
def test_sleep_keeps_new_weights_at_level_1_and_asks_for_them_again_at_level_2(folder, reference, on_threads, options):
    with load(folder, **options) as llm:
        original, model = trace(run(llm, IDS, PARAMS)), moved(reference)
        llm.sleep(2), llm.wake_up()
        assert trace(run(llm, IDS, PARAMS)) == original
        llm.load_weights(model.state_dict())
        expected = trace(run(llm, IDS, PARAMS))
        llm.sleep(1), llm.wake_up(["weights"])
        assert llm.is_sleeping()
        with pytest.raises(EngineAsleepError, match="kv_cache"):
            run(llm, IDS, PARAMS)
        llm.wake_up(["kv_cache"])
        assert trace(again := run(llm, IDS, PARAMS)) == expected != original
        assert again.num_cached_tokens == 0
        llm.sleep(2), llm.wake_up()
        for use in (lambda: run(llm, IDS, PARAMS), lambda: llm.embed_tokens(IDS), lambda: llm.unembed(torch.ones(72))):
            with pytest.raises(EngineAsleepError, match=r"16 tensors are missing.*sleep\(level=2\) discarded"):
                use()
        send_singly(llm, model)
        assert trace(run(llm, IDS, PARAMS)) == expected


@pytest.mark.native
def test_sleep_frees_memory_and_outlasts_the_checkpoints_files(folder, tmp_path):
    llm = load(shutil.copytree(folder, tmp_path / "copy"))
    expected, runner = trace(run(llm, IDS, PARAMS)), llm._engine.runner
    held = runner.memory.layers[0].memory.array.base, runner.loaded.registry.matrices[2].matrix.arrays[0].base
    held = list(map(weakref.ref, held))
    gc.disable()
    try:
        llm.sleep(2)
        assert [own() is None for own in held] == [True, True]
    finally:
        gc.enable()
    shutil.rmtree(tmp_path / "copy")
    llm.wake_up()
    assert trace(run(llm, IDS, PARAMS)) == expected
    for call in (lambda: llm.sleep(3), lambda: llm.wake_up(["cache"])):
        with pytest.raises(ValueError, match=r"level|tags"):
            call()


def test_an_open_request_goes_on_as_if_its_tokens_were_a_prompt_of_the_new_model(llm, folder, reference):
    engine, model, guided = load(folder)._engine, moved(reference, 0.1), {"guidance_scale": 2}
    engine.add(engine.input_processor.request("open", IDS, greedy(8, negative_prompt=IDS[:5], **guided)))
    early = [tokens(output) for _ in range(3) for output in engine.step()][-1]
    engine.load_weights(model.state_dict())
    while engine.has_work:
        outputs = engine.step()
    llm.load_weights(model.state_dict())
    later = tokens(run(llm, IDS + early, greedy(5, negative_prompt=IDS[:5] + early, **guided)))
    assert tokens(outputs[0]) == early + later


def test_a_pause_aborts_awaits_or_keeps_requests_and_holds_new_ones(folder, reference):
    model, long = moved(reference, 0.1), greedy(300)

    async def last(outputs):
        return [output async for output in outputs][-1].outputs[0]

    async def begin(llm, name):
        await anext(outputs := llm.generate(IDS, long, name))
        return asyncio.create_task(last(outputs))

    async def main(llm):
        for mode, reason in ("abort", "abort"), ("wait", "length"):
            task = await begin(llm, mode)
            await llm.pause_generation(mode=mode)
            assert await llm.is_paused()
            assert (await task).finish_reason == reason
            await llm.resume_generation()

        kept = await begin(llm, "kept")
        await llm.pause_generation(mode="keep")
        held, dropped = (asyncio.create_task(last(llm.generate(IDS, greedy(4), name))) for name in ("held", "dropped"))
        while len(llm._background.engine.requests) < 3:
            await asyncio.sleep(0.001)
        await llm.abort("dropped")
        with pytest.raises(ValueError, match="has no tensor"):
            await llm.load_weights({"nothing": torch.ones(1)})
        await llm.sleep(2)
        await llm.resume_generation()
        await llm.load_weights(model.state_dict())
        assert await llm.is_sleeping()
        assert [kept.done(), held.done()] == [False, False]
        await llm.wake_up()
        assert (await held).token_ids == reference_greedy(model, IDS, 4)
        assert (len((await kept).token_ids), (await dropped).finish_reason) == (300, "abort")
        torch.testing.assert_close(await llm.unembed(torch.ones(72)), model.lm_head(torch.ones(72)))

    llm = AsyncLLM(EngineArgs(folder, dtype="float32", kv_cache_memory_bytes=8 << 20))
    long.logits_processors = [serving.slow(0.003)]
    try:
        asyncio.run(asyncio.wait_for(main(llm), 60))
    finally:
        llm.shutdown()


def test_a_sleep_that_waits_leaves_pauses_as_their_callers_set_them(folder):
    gate = threading.Event()

    async def until_paused():
        while not await llm.is_paused():
            await asyncio.sleep(0.001)

    def held_open(ids, logits):
        """The request goes on until the gate opens."""
        return serving.slow(0.02)(ids, logits) + 1e4 * (2 * gate.is_set() - 1) * (torch.arange(len(logits)) == 5)

    async def main():
        await anext(outputs := llm.generate(IDS, greedy(600, logits_processors=[held_open], stop_token_ids=[5]), "a"))
        sleeping = asyncio.create_task(llm.sleep(1, "wait"))
        await until_paused()
        sleeping.cancel()
        await asyncio.wait([sleeping])
        assert (await llm.is_paused(), await llm.is_sleeping()) == (False, False)

        await llm.sleep(1)
        with pytest.raises(EngineAsleepError):
            await llm.pause_generation(mode="wait")
        await llm.wake_up()
        sleeping = asyncio.create_task(llm.sleep(1, "wait"))
        await until_paused()
        pausing = asyncio.create_task(llm.pause_generation(mode="wait"))
        await asyncio.sleep(0)
        gate.set()
        await asyncio.gather(sleeping, pausing)
        assert [output async for output in outputs][-1].outputs[0].stop_reason == 5
        assert (await llm.is_paused(), await llm.is_sleeping()) == (True, True)

    llm = AsyncLLM(EngineArgs(folder, dtype="float32", kv_cache_memory_bytes=8 << 20))
    try:
        asyncio.run(asyncio.wait_for(main(), 60))
    finally:
        llm.shutdown()


@pytest.mark.native
@pytest.mark.parametrize("family", ["mistral", "lfm2"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_the_same_weights_sent_again_at_any_step_change_no_bit(tmp_path, family, seed):
    """Under random pressure, with sleep and aborts, for requests that use all there is inside the model."""
    model, draw = families.save(tmp_path, family, **FAMILIES[family]), random.Random(seed)

    def drawn_params():
        guided = {"guidance_scale": 2, "negative_prompt": random_ids(draw.randint(1, 60), 1)}
        edit = Steering(torch.ones(96) / 9, 1, positions=draw.choice(["all", "output", [-1]]))
        maps = {"attention_layers": [1], "attention_last": draw.choice([None, 3])}
        choices = (
            guided,
            {"steering": [edit]},
            maps,
            {"latent_steps": 5},
            {"hidden_states": "all", "prompt_logprobs": 0},
        )
        options = {name: value for own in choices if draw.random() < 0.6 for name, value in own.items()}
        options |= draw.choice([{"n": 3}, {"temperature": 0}, {"temperature": 0, "use_beam_search": True, "n": 2}])
        return seeded(12, logprobs=0, allowed_token_ids=IDS[:4], output_kind=RequestOutputKind.FINAL_ONLY, **options)

    pending = {str(at): (random_ids(draw.randint(1, 60)), drawn_params()) for at in range(8)}
    plain = families.start(tmp_path, enable_prefix_caching=False)
    expected, found = {name: trace(run(plain, *own)) for name, own in pending.items()}, {}
    engine = families.start(
        tmp_path,
        max_model_len=80,
        num_gpu_blocks_override=draw.choice([5, 9, 99]),
        max_num_seqs=draw.choice([1, 3, 99]),
        max_num_batched_tokens=draw.choice([7, 64]),
        speculative_config=draw.choice([None, {"method": "ngram", "prompt_lookup_min": 1}]),
    )._engine
    while pending or engine.requests:
        if pending and (draw.random() < 0.3 or not engine.requests):
            name, own = pending.popitem()
            engine.add(engine.input_processor.request(name, *own))
        if (chance := draw.random()) < 0.03:
            engine.load_weights(model.state_dict())
        elif chance < 0.05:
            engine.sleep(1), engine.weights.wake_up(None)
        found |= {output.request_id: trace(output) for output in engine.step()}
        if draw.random() < 0.05 and engine.abort("3"):
            del expected["3"]
    assert found == expected
    assert engine.scheduler.pool.held == len(engine.scheduler.queue) == len(engine.scheduler.parked) == 0
