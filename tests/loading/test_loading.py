import datetime
import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from spanwise import LLM, SamplingParams
from spanwise.utils import machine
from tests.support import tiny
from tests.support.tiny import greedy, load, prompt_scores, random_ids, reference_greedy, reference_scores, run, tokens

IDS = random_ids(70)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_equals_reference(llm, reference, tolerance=2e-4):
    result = run(llm, IDS, greedy(4, prompt_logprobs=0))
    assert prompt_scores(result) == pytest.approx(reference_scores(reference, IDS), abs=tolerance)
    assert tokens(result) == reference_greedy(reference, IDS, 4)


@pytest.mark.parametrize("kernels", ["", "portable"])
@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"tie_word_embeddings": True},
        {"num_key_value_heads": 6},
        {"num_key_value_heads": 1, "head_dim": 80},
        {"head_dim": 112, "hidden_act": "gelu_pytorch_tanh"},
        {"attention_bias": True, "mlp_bias": True},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
        {"shard_size": "100KB"},
    ],
    ids=str,
)
def test_each_variant_equals_the_reference(tmp_path, monkeypatch, kernels, variant):
    monkeypatch.setenv("SPANWISE_KERNELS", kernels)
    reference = tiny.save_model(tmp_path, **variant)
    assert_equals_reference(load(tmp_path, skip_tokenizer_init=True), reference)


def test_the_older_spelling_of_rotary_scaling(tmp_path):
    reference = tiny.save_model(tmp_path, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0})
    edit_json(
        tmp_path / "config.json", rope_parameters=None, rope_theta=500, rope_scaling={"type": "linear", "factor": 2}
    )
    assert_equals_reference(load(tmp_path, skip_tokenizer_init=True), reference)


@pytest.mark.parametrize(
    "options", [{"dtype": "auto"}, {"dtype": torch.float16}, {"kv_cache_dtype": "bfloat16"}], ids=str
)
def test_a_16_bit_cache_stays_close(folder, reference, options):
    scores = prompt_scores(run(load(folder, **options), IDS, greedy(0, prompt_logprobs=0)))
    assert scores == pytest.approx(reference_scores(reference, IDS), abs=0.15 if "kv_cache_dtype" in options else 0.02)


@pytest.mark.parametrize("kernels", ["", "portable"], ids=["fastest", "portable"])
def test_an_int8_cache_stays_close_and_holds_more(folder, reference, monkeypatch, kernels):
    monkeypatch.setenv("SPANWISE_KERNELS", kernels)
    narrow, wide = (load(folder, kv_cache_dtype=kind, kv_cache_memory_bytes=1 << 20) for kind in ("int8", "float16"))
    scores, expected = prompt_scores(run(narrow, IDS, greedy(0, prompt_logprobs=0))), reference_scores(reference, IDS)
    assert scores == pytest.approx(expected, abs=0.3)
    assert scores != pytest.approx(expected, abs=0.02)
    assert narrow._engine.capacity.blocks > wide._engine.capacity.blocks


@pytest.mark.parametrize("zipped", [True, False])
def test_sharded_bin_files(copy, reference, zipped):
    tensors = load_file(copy / "model.safetensors")
    shard_of = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        part = {name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}
        torch.save(part, copy / shard, _use_new_zipfile_serialization=zipped)
    (copy / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (copy / "model.safetensors").unlink()
    assert_equals_reference(load(copy), reference)
    (copy / shard).unlink()
    with pytest.raises(ValueError, match="lacks the shard"):
        load(copy)


def test_a_bin_file_with_any_other_object_is_refused(copy):
    torch.save({"when": datetime.date(2020, 1, 1)}, copy / "pytorch_model.bin")
    with pytest.raises(ValueError, match="more than tensors"):
        load(copy, load_format="pt")


@pytest.mark.parametrize("kept", [0, 0.001, 0.7])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "config.json", "tokenizer.json"])
def test_a_cut_off_file_is_named(copy, name, kept):
    torch.save(load_file(copy / "model.safetensors"), copy / "pytorch_model.bin")
    data = (copy / name).read_bytes()
    (copy / name).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(ValueError, match=name):
        load(copy, load_format="pt" if name.endswith("bin") else "auto")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["MambaForCausalLM"], "auto_map": {"AutoModel": "code.Model"}}, "MambaForCausalLM"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "axial", "factor": 2}}, "axial"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"intermediate_size": 99}, "has the shape"),
        ({"num_hidden_layers": 3}, "lacks the tensor"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_by_name(folder, changes, named):
    with pytest.raises(ValueError, match=named):
        load(folder, hf_overrides=changes)


def test_integer_weights_are_refused(copy):
    tensors = {name: tensor.to(torch.int8) for name, tensor in load_file(copy / "model.safetensors").items()}
    save_file(tensors, copy / "model.safetensors")
    with pytest.raises(ValueError, match=r"is int8"):
        load(copy)


@pytest.mark.parametrize("name", ["/no/such/folder", "not a valid name", ""])
def test_an_unknown_model(name):
    with pytest.raises(ValueError, match="not a folder"):
        LLM(name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(copy, llm, encoding):
    for path in copy.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert run(load(copy), "The keeper", greedy()).outputs == run(llm, "The keeper", greedy()).outputs


def test_dummy_weights_need_only_a_config(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    first, second = (
        run(load(tmp_path, load_format="dummy", skip_tokenizer_init=True), IDS, greedy()) for _ in range(2)
    )
    assert len(tokens(first)) == 8
    assert tokens(first) == tokens(second)
    with pytest.raises(ValueError, match="skip_tokenizer_init"):
        load(tmp_path, load_format="dummy")
    with pytest.raises(ValueError, match="has no weights"):
        load(tmp_path, skip_tokenizer_init=True)


def test_generation_config_gives_defaults_and_more_end_tokens(copy, reference):
    first, second, third = reference_greedy(reference, IDS, 3)
    edit_json(copy / "generation_config.json", temperature=0, max_new_tokens=2, eos_token_id=[tiny.EOS, third])
    llm = load(copy)
    assert tokens(run(llm, IDS, None)) == [first, second]
    output = run(llm, IDS, SamplingParams(temperature=0)).outputs[0]
    assert (output.token_ids, output.finish_reason, output.stop_reason) == ([first, second, third], "stop", third)
    assert len(tokens(run(llm, IDS, greedy(5)))) == 5
    assert load(copy, generation_config="vllm").get_default_sampling_params() == SamplingParams()
    assert load(copy, override_generation_config={"max_new_tokens": 9}).get_default_sampling_params().max_tokens == 9


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "awq"},
        {"pipeline_parallel_size": 2},
        {"quantization": "fp8"},
        {"logits_processors": ["module:Class"]},
        {"kv_cache_dtype": "fp8"},
        {"dtype": "int4"},
        {"max_num_seqs": 0},
        {"max_model_len": 701},
        {"max_model_len": 100, "num_gpu_blocks_override": 6},
        {"kv_cache_memory_bytes": 1 << 50},
        {"chat_template": "no/such/file.jinja"},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(folder, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        load(folder, **options)


def test_options_that_change_no_result_are_accepted(folder, reference):
    harmless = {"swap_space": 4, "gpu_memory_utilization": 0.5, "trust_remote_code": True, "task": "generate"}
    assert_equals_reference(load(folder, block_size=8, **harmless), reference)
    with pytest.raises(TypeError, match="no_such_option"):
        load(folder, no_such_option=1)


def test_start_up_says_what_runs_and_explains_a_shortfall(folder, monkeypatch, caplog):
    monkeypatch.setattr(machine, "available_memory", [200_000, 900_000].pop)  # before the weights, then after
    monkeypatch.setenv("SPANWISE_KERNELS", "portable")
    monkeypatch.setenv("SPANWISE_NUM_THREADS", "3")
    with caplog.at_level(logging.INFO):
        LLM(folder)
    shortfall, start_up = caplog.messages
    assert "limited by the memory available" in shortfall
    assert "on portable kernels, 3 threads, with a cache of" in start_up


def test_an_unknown_kernel_set_is_refused(folder, monkeypatch):
    monkeypatch.setenv("SPANWISE_KERNELS", "sse1")
    with pytest.raises(ValueError, match=r"SPANWISE_KERNELS.*portable"):
        load(folder)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}
         | {"a/memory.max": "9000", "a/memory.current": "5000", "a/memory.stat": "anon 4000\ninactive_file 1000"}),
        ("2:cpu,cpuacct:/a\n1:memory:/a", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}
         | {"memory/a/memory.limit_in_bytes": "9000", "memory/a/memory.usage_in_bytes": "4000"}),
    ],
    ids=["v2", "v1"],
)  # fmt: skip
def test_threads_and_memory_follow_the_cgroup(tmp_path, monkeypatch, membership, files):
    for name, content in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "CPU_ROOT", tmp_path)
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert (machine.thread_count(), machine.available_memory()) == (3, 5000)
