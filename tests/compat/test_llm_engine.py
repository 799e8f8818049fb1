"""What vLLM's scripts and trainers reach through `LLM`: the stepped engine, its configs, and masks."""

import asyncio
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from spanwise.v1.metrics.reader import Counter, Gauge, Histogram

from spanwise import (
    AsyncEngineArgs,
    AsyncLLM,
    AsyncLLMEngine,
    BeamSearchParams,
    GuidedDecodingParams,
    InvalidInputError,
    LoRARequest,
    PoolingParams,
    SamplingParams,
)
from tests.support import serving, tiny
from tests.support.tiny import greedy, random_ids, run, seeded, tokens

IDS, GLM = random_ids(40), Path(__file__).parents[1] / "data/glm4v-tiny"


def test_stepping_gives_what_generate_does(llm):
    engine, params, last = llm.llm_engine, seeded(6, n=2, logprobs=1), {}
    engine.add_request("a", IDS, params)
    engine.step()
    engine.add_request("b", IDS[:5], PoolingParams(task="embed"))
    engine.add_request("dropped", IDS, params)
    with pytest.raises(InvalidInputError, match="in use"):
        engine.add_request("a", IDS, params)
    with pytest.raises(RuntimeError, match="unfinished requests"):
        run(llm, IDS, params)
    engine.abort_request(["dropped", "unknown"])
    assert engine.get_num_unfinished_requests() == 2
    while engine.has_unfinished_requests():
        last |= {output.request_id: output for output in engine.step()}
        assert engine.reset_prefix_cache(reset_running_requests=not last.keys() - {"a"})
    assert (last.keys(), engine.step()) == ({"a", "b"}, [])
    assert tiny.trace(last["a"]) == tiny.trace(run(llm, IDS, params))
    assert last["b"].outputs.data.tolist() == llm.embed([IDS[:5]], use_tqdm=False)[0].outputs.embedding


def test_an_interrupted_step_leaves_nothing_open(llm):
    def interrupt(ids, logits):
        raise KeyboardInterrupt

    llm.llm_engine.add_request("a", IDS, greedy(2, logits_processors=[interrupt]))
    with pytest.raises(KeyboardInterrupt):
        llm.llm_engine.step()
    assert not llm.llm_engine.has_unfinished_requests()


def test_configs(folder):
    llm = tiny.load(folder, max_model_len=64, served_model_name=["a", "b"], hf_overrides={"id2label": {"0": "no"}})
    config = llm.llm_engine.vllm_config.model_config
    assert (config.max_model_len, config.served_model_name, config.dtype) == (64, "a", torch.float32)
    assert (config.hf_config.id2label, config.get_hidden_size(), config.seed) == ({0: "no"}, tiny.WIDTH, 0)
    assert llm.llm_engine.cache_config.block_size == 16
    assert {"generate", "embed"} <= set(llm.supported_tasks)
    with pytest.raises(AttributeError, match="collective_rpc has no counterpart in Spanwise: see load_weights"):
        llm.collective_rpc("reload_weights")


@pytest.mark.parametrize("at_once", [False, True])
def test_a_trainer_sends_weights(llm, tmp_path, at_once):
    model = tiny.save_model(tmp_path, initializer_range=0.1)
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    if at_once:
        runner.reload_weights(weights_iterator=model.named_parameters(), is_checkpoint_format=True)
    for pair in () if at_once else model.named_parameters():
        runner.model.load_weights([pair])
    llm.llm_engine.reset_encoder_cache()
    assert tokens(run(llm, IDS, greedy(6))) == tiny.reference_greedy(model, IDS, 6)


@pytest.mark.parametrize("options", [{}, {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}])
def test_the_sampling_mask_holds_what_transformers_leaves(folder, reference, options):
    llm = tiny.load(folder, return_sampling_mask=True, **options)
    filters = transformers.LogitsProcessorList([transformers.TopKLogitsWarper(9), transformers.TopPLogitsWarper(0.8)])
    for output in run(llm, IDS, seeded(8, n=2, top_k=9, top_p=0.8, temperature=1)).outputs:
        logits = reference(torch.tensor([IDS + output.token_ids[:-1]])).logits[0, len(IDS) - 1 :]
        assert output.sampling_mask.token_ids == [
            row.isfinite().nonzero()[:, 0].tolist() for row in filters(None, logits)
        ]
    for params in (greedy(1), SamplingParams()):
        with pytest.raises(InvalidInputError, match="return_sampling_mask needs"):
            run(llm, IDS, params)


def test_metrics(folder, llm):
    counting = tiny.load(folder, disable_log_stats=False)
    run(counting, IDS, greedy(3))
    found, labels = {metric.name: metric for metric in counting.get_metrics()}, {"model_name": str(folder)}
    assert found["vllm:generation_tokens"] == Counter("vllm:generation_tokens", labels, 3)
    assert found["vllm:num_requests_running"] == Gauge("vllm:num_requests_running", labels, 0)
    assert isinstance(sizes := found["vllm:request_prompt_tokens"], Histogram)
    assert (sizes.count, sizes.sum, sizes.buckets["20.0"], sizes.buckets["50.0"]) == (1, 40, 0, 1)
    with pytest.raises(RuntimeError, match="disable_log_stats=False"):
        llm.get_metrics()


def test_arguments_in_vllms_places(llm, capsys):
    chat, params = [{"role": "user", "content": "a"}], greedy(2)
    copied = SamplingParams(**{name: getattr(params, name) for name in params.__struct_fields__})
    assert tokens(llm.chat(chat, copied, False, None, 1)[0]) == tokens(llm.chat(chat, params, use_tqdm=False)[0])
    assert "prompt/s" not in capsys.readouterr().err


def test_a_program_may_set_attributes_of_vllms_names(folder):
    class Wrapped(tiny.LLM):
        def __init__(self):
            self.model_config = self.llm_engine = self.vllm_config = self.supported_tasks = self._processor = "mine"
            super().__init__(folder, disable_log_stats=False, num_gpu_blocks_override=44)

    (llm := Wrapped()).sleep(mode="abort")
    assert (llm.model_config, llm.llm_engine, llm.is_sleeping()) == ("mine", "mine", True)


@pytest.mark.parametrize(
    "line",
    [
        "del llm.llm_engine.model_executor.driver_worker; del llm.llm_engine.model_executor",
        "del llm.llm_engine",
        "llm.llm_engine.engine_core.shutdown()",
    ],
)
def test_the_ways_that_scripts_free_a_model(folder, line):
    exec(line, {"llm": (llm := tiny.load(folder))})
    with pytest.raises(RuntimeError, match="is closed"):
        run(llm, IDS, greedy(1))


def test_vllms_further_keywords(llm):
    def prompt_ids(**options):
        return llm.generate([IDS], greedy(1), tokenization_kwargs=options, guided_options_request=None)[
            0
        ].prompt_token_ids

    assert prompt_ids(truncation=True, max_length=5) == IDS[-5:]
    assert llm.score(text_1="a", text_2="b")[0].outputs.score == llm.score("a", "b")[0].outputs.score
    assert LoRARequest("a", 1, lora_local_path="here", base_model_name="any").lora_path == "here"
    assert LoRARequest("a", 1, lora_path="here", lora_local_path=None).lora_path == "here"
    (found,) = llm.beam_search("a", BeamSearchParams(2, 3, allowed_token_ids=[9], skip_special_tokens=True))
    assert (found.sequences[0].tokens[-3:], found.sequences[0].text[0]) == ([9] * 3, "a")
    assert llm.model_config.hf_config.to_dict()["hidden_size"] == tiny.WIDTH
    for call, cause in (
        (lambda: prompt_ids(max_length=5), "needs truncation=True"),
        (lambda: LoRARequest("a", 1, lora_path="here", lora_local_path="there"), "not both"),
        (lambda: llm.generate("a", guided_options_request={"guided_regex": "a"}), "set structured_outputs"),
        (lambda: PoolingParams(normalize=False), "normalize is not supported: set use_activation"),
        (lambda: tiny.load(llm.model_config.model, pooler_config={"softmax": True}), "set use_activation"),
    ):
        with pytest.raises(InvalidInputError, match=cause):
            call()


def test_guided_decoding_may_be_assigned_again():
    params = SamplingParams(guided_decoding=GuidedDecodingParams(regex="a"))
    params.guided_decoding = GuidedDecodingParams(regex="b")
    moved = params.clone()
    assert moved.structured_outputs.regex == moved.clone().structured_outputs.regex == "b"
    moved.guided_decoding = None  # as it reads once it has moved
    assert moved.clone().structured_outputs.regex == "b"


def test_as_cogagents_published_server_calls_it():
    async def reply(image):
        prompt, params = (
            {"prompt": "Open it", "multi_modal_data": {"image": image}},
            SamplingParams(best_of=1, top_k=-1, max_tokens=2),
        )
        return [output async for output in engine.generate(prompt=prompt, sampling_params=params, request_id="1.5")][-1]

    options = {"dtype": "bfloat16", "trust_remote_code": True, "worker_use_ray": True, "disable_log_requests": True}
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=GLM, tensor_parallel_size=1, **options))
    plain, pictured = (asyncio.run(reply(image)) for image in (None, Image.new("RGB", (9, 9))))
    assert (None in plain.prompt_token_ids, None in pictured.prompt_token_ids) == (False, True)
    engine.shutdown()


def test_an_async_engine_may_abort_as_it_sleeps(folder):
    async def work():
        stream = engine.generate(IDS, greedy(400, logits_processors=[serving.slow()]), "a")
        await anext(stream)
        assert (engine.get_num_unfinished_requests(), (await engine.get_model_config()).model) == (1, str(folder))
        assert await engine.get_tokenizer() is engine.tokenizer
        await engine.abort("unknown", internal=False), await engine.reset_mm_cache()
        await engine.sleep(1, "abort")
        assert [output async for output in stream][-1].outputs[0].finish_reason == "abort"
        assert (await engine.is_sleeping(), await engine.is_paused()) == (True, False)

    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(folder, worker_use_ray=True, num_gpu_blocks_override=44))
    asyncio.run(work())
    engine.shutdown()
