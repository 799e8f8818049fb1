"""vLLM's engine options, as keywords and as flags."""

import argparse
import dataclasses
import json
import pickle

import pytest

from spanwise import AsyncEngineArgs, EngineArgs, InvalidInputError
from spanwise.cli import main, serve
from spanwise.cli.flags import engine_options
from spanwise.cli.spelling import with_dashes
from spanwise.compat.options import NO_EFFECT, OPTIONS, REMEDIES
from spanwise.utils.argparse_utils import FlexibleArgumentParser
from spanwise.utils.declarations import options_of
from tests.support import tiny


def test_no_option_has_two_meanings():
    assert not NO_EFFECT.keys() & REMEDIES.keys()
    assert not OPTIONS.keys() & options_of(EngineArgs).keys()


def test_those_with_no_effect_are_named_in_the_log(caplog):
    assert EngineArgs("m", **dict.fromkeys(NO_EFFECT, 1)) == EngineArgs("m")
    assert all(name in caplog.text for name in NO_EFFECT)


def test_the_others_are_refused_by_name_unless_they_ask_for_nothing():
    assert EngineArgs("m", **dict.fromkeys(REMEDIES) | {"nnodes": 1, "config_format": "hf"}) == EngineArgs("m")
    for name, remedy in REMEDIES.items():
        with pytest.raises(InvalidInputError) as refusal:
            AsyncEngineArgs("m", **{name: 2})
        assert (refusal.value.field, remedy in str(refusal.value)) == (name, True)
    with pytest.raises(TypeError, match=r"'max_modle_len' is not an option.*Did you mean max_model_len"):
        EngineArgs("m", max_modle_len=8)
    with pytest.raises(InvalidInputError, match="external_launcher"):
        EngineArgs("m", tensor_parallel_size=2, distributed_executor_backend="external_launcher")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"spec_model": "d", "spec_tokens": 2}, {"speculative_config": {"model": "d", "num_speculative_tokens": 2}}),
        ({"rope_theta": 5.0, "hf_overrides": {"a": 1}}, {"hf_overrides": {"a": 1, "rope_theta": 5.0}}),
        ({"worker_use_ray": True, "speculative_model": None, "num_speculative_tokens": 5}, {}),
        ({"guided_decoding_backend": "xgrammar"}, {}),
        *(
            ({"guided_decoding_backend": name}, {"structured_outputs_config": {"disable_any_whitespace": True}})
            for name in ("outlines", "xgrammar:disable-any-whitespace")
        ),
        (
            {"worker_use_ray": True, "tensor_parallel_size": 2},
            {"distributed_executor_backend": "ray", "tensor_parallel_size": 2},
        ),
    ],
)
def test_some_stand_for_ours(given, meant):
    assert EngineArgs("m", **given) == EngineArgs("m", **meant)


def test_a_field_that_is_given_twice_is_refused():
    with pytest.raises(InvalidInputError, match="spec_tokens is short for"):
        EngineArgs("m", spec_tokens=2, speculative_config={"num_speculative_tokens": 3})


def test_assigning_is_checked_and_leaves_a_running_engine_alone(folder):
    args = AsyncEngineArgs(folder, max_logprobs=5, num_gpu_blocks_override=44)
    llm = tiny.LLM.from_engine_args(args)
    args.max_logprobs, args.spec_method = 7, "ngram"
    assert (args.max_logprobs, args.speculative_config, llm.model_config.max_logprobs) == (7, {"method": "ngram"}, 5)
    assert pickle.loads(pickle.dumps(args)) == AsyncEngineArgs(**dataclasses.asdict(args)) == args
    with pytest.raises(InvalidInputError, match="max_num_seqs"):
        args.max_num_seqs = 0
    assert args.max_num_seqs is None


def test_a_programs_subclasses_keep_working():
    class Labelled(EngineArgs):
        pass

    class Singleton(type):
        pass

    args = Labelled("m")
    args.label, args.seed = "mine", 3
    assert (args.label, args.seed) == ("mine", 3)
    assert issubclass(Singleton("Shared", (tiny.LLM,), {}), tiny.LLM)


def test_a_scripts_own_parser(tmp_path):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model="m", enforce_eager=True)
    parser.add_argument("--rgb_outputs", action="store_true")
    parser.add_argument("--device", default="the script's own")
    assert EngineArgs.from_cli_args(parser.parse_args([])) == EngineArgs("m", enforce_eager=True)
    (tmp_path / "flags.yaml").write_text("seed: 3\nmax-num-seqs: 4")
    flags = f"--max_model_len 2k --max-num-seqs 5 --config {tmp_path}/flags.yaml --rgb_outputs --no-enforce-eager"
    parsed = parser.parse_args(flags.split())
    assert parsed.rgb_outputs
    assert EngineArgs.from_cli_args(parsed) == EngineArgs("m", max_model_len=2000, max_num_seqs=5, seed=3)


def test_a_scripts_parser_has_the_flags_that_a_server_lacks():
    parser = AsyncEngineArgs.add_cli_args(EngineArgs.add_cli_args(FlexibleArgumentParser()), async_args_only=True)
    parser.add_argument_group("own").add_argument("--old", deprecated=True)
    flags = "--logits-processors a:B c:D --return-sampling-mask --enable-log-requests"
    args = AsyncEngineArgs.from_cli_args(parser.parse_args(flags.split()))
    assert (args.logits_processors, args.return_sampling_mask, args.enable_log_requests) == (["a:B", "c:D"], True, True)
    with pytest.raises(AttributeError, match="read its model_config"):
        args.create_engine_config()


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("-q awq -O3 -ep --attention-backend FLASH_ATTN --cudagraph-capture-sizes 1 2", {"quantization": "awq"}),
        ("--tensor-parallel 2 --gpu-memory-util=0.5", {"tensor_parallel_size": 2, "gpu_memory_utilization": 0.5}),
        (
            "--limit-mm-per-prompt.image 2 -cc.mode=3",
            {"limit_mm_per_prompt": {"image": 2}, "compilation_config": {"mode": 3}},
        ),
        (
            "--hf_overrides.text_config.sliding_window=1K --hf-overrides.architectures+ A,B --hf-overrides.pad -1",
            {"hf_overrides": {"text_config": {"sliding_window": 1024}, "architectures": ["A", "B"], "pad": -1}},
        ),
        (
            '--hf-overrides.a.c 3 --hf_overrides {"a":{"b":1,"c":2},"d":["x"],"e":5} --hf-overrides.d+ y',
            {"hf_overrides": {"a": {"b": 1, "c": 3}, "d": ["x", "y"], "e": 5}},
        ),
        ('--hf-overrides={"a":1,"b":2} --hf-overrides.a.c=3', {"hf_overrides": {"a": {"c": 3}, "b": 2}}),
        ("--quantization None --max-model-len= --hf-token", {"hf_token": True}),
        (
            "--enable-chunked-prefill True --limit-mm-per-prompt image=5,video=0",
            {"enable_chunked_prefill": True, "limit_mm_per_prompt": {"image": 5, "video": 0}},
        ),
        (
            "--limit-mm-per-prompt image=5 --limit-mm-per-prompt.video 0",
            {"limit_mm_per_prompt": {"image": 5, "video": 0}},
        ),
        (
            '-sc {"method":"ngram"} --speculative-config.num_speculative_tokens 2',
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        ),
        ("--speculative-model [ngram]", {"speculative_config": {"model": "[ngram]"}}),
    ],
)
def test_flags_as_vllm_takes_them(flags, meant):
    serve.add_arguments(parser := argparse.ArgumentParser())
    assert EngineArgs(**engine_options(parser.parse_args(with_dashes(["m", *flags.split()])))) == EngineArgs(
        "m", **meant
    )


def test_a_default_for_grammars(folder):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 9, "maxItems": 9}
    params = tiny.seeded(99, structured_outputs={"json": schema}, ignore_eos=False)
    texts = [
        tiny.run(tiny.load(folder, structured_outputs_config=config), "a", params).outputs[0].text
        for config in ({"backend": "xgrammar"}, {"disable_any_whitespace": True})
    ]
    assert texts[0] != texts[1] == json.dumps([1] * 9, separators=",:")
    with pytest.raises(InvalidInputError, match="structured_outputs_config"):
        tiny.load(folder, structured_outputs_config={"whitespace": False})


@pytest.mark.parametrize("command", main.COMMANDS)
def test_no_command_loses_a_short_flag_to_vllms(command):
    main._module(command).add_arguments(parser := argparse.ArgumentParser())
    meanings = {"chat": "quick", "bench serve": None}
    assert getattr(parser._option_string_actions.get("-q"), "dest", None) == meanings.get(command, "quantization")
