import io
import json
import math
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from spanwise.bench.ceilings import Ceilings
from spanwise.bench.roofline import Roofline
from spanwise.bench.workloads import Workload
from spanwise.cli.main import COMMANDS, main
from spanwise.loading.loader import load_model
from spanwise.options import EngineArgs
from tests.support import tiny
from tests.support.tiny import greedy, run

GREEDY = ["--temperature", "0", "--max_tokens=6", "--ignore-eos", "--dtype", "float32"]


@pytest.mark.parametrize("command", [[], *(name.split() for name in COMMANDS)], ids=str)
def test_help_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "spanwise", *command, "--help"]
    finished = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert finished.stdout.startswith("usage: spanwise")
    assert "spanwise.cli" in finished.stderr
    assert "torch" not in finished.stderr


def test_generate(llm, folder, capsys, monkeypatch):
    expected = [run(llm, prompt, greedy(6)).outputs[0].text for prompt in ("The keeper", "A book")]
    assert main(["generate", str(folder), "The keeper", *GREEDY, "A book", "--json"]) == 0
    assert [json.loads(line)["text"] for line in capsys.readouterr().out.split("\n")[:-1]] == expected
    monkeypatch.setattr(sys, "stdin", io.StringIO("A book"))
    assert main(["generate", f"--model={folder}", *GREEDY]) == 0
    assert capsys.readouterr().out == f"A book{expected[1]}\n"


def test_bench(tmp_path, capsys):
    tiny.save_model(tmp_path, max_position_embeddings=2048)
    assert main(["bench", str(tmp_path), "--skip-tokenizer-init", "--rounds", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report.keys() >= report["shares"].keys() == {"single", "prefill", "batch", "prefix", "score"}


def test_a_ceiling_counts_each_weight_and_each_shared_position_once(tmp_path):
    tiny.save_model(tmp_path)
    args = EngineArgs(tmp_path, dtype="float32", skip_tokenizer_init=True)
    loaded, stored = load_model(args), load_file(tmp_path / "model.safetensors")
    layers = sum(own.numel() for name, own in stored.items() if "_proj.weight" in name)
    roofline = Roofline.of(loaded, args, Ceilings(math.inf, {"float32": 2}))  # a multiply-add takes a second
    assert roofline.layers.multiplying == layers
    attention = (1 + 2 + 3 + 3) * roofline.attended.multiplying
    expected = 4 * layers + 2 * stored["model.embed_tokens.weight"].numel() + attention
    assert roofline.seconds(Workload([[1, 2, 3], [1, 2, 4]], [1, 1])) == expected


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["generate", "/no/such/model", "a"], "not a folder"),
        (["generate", "/no/such/model", "a", "--top-p", "3"], "top_p"),
        (["chat"], "Name one model"),
        (["bench", "model", "--only", "sideways"], "sideways"),
    ],
)
def test_mistakes_get_one_line_and_no_traceback(arguments, named, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
