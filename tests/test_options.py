"""One declaration gives an option its validation, its flag with its help, its YAML key and its Ray setting."""

import argparse
import json
import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from spanwise import InvalidInputError
from spanwise.cli import config_file, run_batch, segment, serve
from spanwise.cli.flags import add_flags, describe
from spanwise.cli.spelling import with_dashes
from spanwise.geo.options import SceneOptions
from spanwise.options import EngineArgs
from spanwise.ray import application, replicas
from spanwise.server.options import ServerArgs
from spanwise.utils import machine
from spanwise.utils.declarations import check_options, option, options_of


@dataclass(frozen=True)
class Example:
    width: int | None = option(8, "100% new", low=2, high=64, also=-1, short_flag="-w")
    share: float = option(0.5, "a fraction", above=0, high=1)
    mode: str | None = option(None, "how", choices=("fast", "slow"))
    names: list[str] = option(["a"], "who")
    folder: str = option("", is_path=True)

    def __post_init__(self):
        check_options(self, Example)


def parser_of(command):
    command.add_arguments(parser := argparse.ArgumentParser())
    return parser


def help_of(parser):
    return "".join(parser.format_help().split())


def test_a_declaration_validates():
    assert Example(None, 1, "fast", folder=Path("a")) == Example(None, 1, "fast", ["a"], "a")
    assert Example(width=-1).names is not Example().names
    for name, value in [("width", 1), ("width", 65), ("width", 2.0), ("share", 0), ("share", None), ("mode", "other")]:
        with pytest.raises(InvalidInputError) as refusal:
            Example(**{name: value})
        assert refusal.value.field == name


def test_a_declaration_gives_a_flag_with_its_help_and_a_yaml_key(tmp_path):
    add_flags(parser := argparse.ArgumentParser(), "example", options_of(Example).values())
    shown = " ".join(parser.format_help().split())
    assert "100% new (at least 2 and at most 64; default: 8)" in shown
    assert "a fraction (above 0 and at most 1; default: 0.5)" in shown
    assert "how (one of fast, slow)" in shown
    assert "--folder" not in shown
    (path := tmp_path / "example.yaml").write_text("width: 16\nnames: [b, 007]\nfolder: c")
    for flags in (["-w", "16", "--names", "b", "007", "--folder", "c"], config_file.read_flags(path, parser)):
        assert vars(parser.parse_args(flags)) == {"width": 16, "names": ["b", "007"], "folder": "c"}


def bounded_options():
    """Each option of a server that has bounds or choices, with a value at its limit and one beyond it."""
    for owner in (EngineArgs, ServerArgs):
        for name, declared in options_of(owner).items():
            if declared.choices:
                yield pytest.param(owner, declared, declared.choices[-1], "other", id=name)
            if declared.low is not None:
                yield pytest.param(owner, declared, declared.low, declared.low - 1, id=f"{name}-low")
            if declared.above is not None:
                yield pytest.param(owner, declared, declared.above + 0.5, declared.above, id=f"{name}-above")
            if declared.high != math.inf:
                yield pytest.param(owner, declared, declared.high, declared.high + 1, id=f"{name}-high")


@pytest.fixture
def readers(monkeypatch, tmp_path):
    """Three ways from an option's name and value to an `EngineArgs` and a `ServerArgs`."""
    served = []
    monkeypatch.setitem(sys.modules, "spanwise.server.run", argparse.Namespace(serve=lambda *args: served.extend(args)))
    monkeypatch.setattr(replicas, "require_ray", lambda: None)
    monkeypatch.setenv("PILLOW_BLOCK_SIZE", "64m")

    def from_flags(*flags):
        served.clear()
        serve.run(parser_of(serve).parse_args(with_dashes(["any", "--ssl-certfile=any", *flags])))
        return served

    def from_yaml(name, value):
        (path := tmp_path / "server.yaml").write_text(f"{name}: {json.dumps(value)}")
        return from_flags(f"--config={path}")

    def from_ray(name, value):
        plan, server = application._read({"model": "any", name: str(value)})
        return plan.engine_args, server

    return {"flag": lambda name, value: from_flags(f"--{name}={value}"), "yaml": from_yaml, "ray": from_ray}


@pytest.mark.parametrize(("owner", "declared", "good", "bad"), list(bounded_options()))
def test_bounds_hold_for_the_flag_the_yaml_key_and_rays_setting(readers, owner, declared, good, bad):
    if declared.ray_remedy:
        with pytest.raises(InvalidInputError, match=declared.ray_remedy):
            readers.pop("ray")(declared.name, good)
    for read in readers.values():
        (args,) = (args for args in read(declared.name, good) if isinstance(args, owner))
        assert getattr(args, declared.name) == good
        with pytest.raises(InvalidInputError) as refusal:
            read(declared.name, bad)
        assert refusal.value.field == declared.name


def test_each_command_shows_the_declared_help():
    served = {**options_of(EngineArgs), **options_of(ServerArgs)}.values()
    for command, options in [(serve, served), (run_batch, served), (segment, options_of(SceneOptions).values())]:
        shown = help_of(parser_of(command))
        for declared in (declared for declared in options if declared.help):
            offered = not (command is run_batch and declared.serve_only)
            assert ("".join(describe(declared).split()) in shown) == offered, declared.name


def test_rules_between_options():
    for build, name in [
        (lambda: EngineArgs("any", tensor_parallel_size=2, distributed_executor_backend="uni"), "tensor_parallel_size"),
        (lambda: ServerArgs(enable_log_outputs=True), "enable_log_outputs"),
        (lambda: SceneOptions(tile=64, overlap=64), "overlap"),
    ]:
        with pytest.raises(InvalidInputError) as refusal:
            build()
        assert refusal.value.field == name


def test_options_and_commands_import_nothing_heavy():
    code = (
        "import sys, spanwise.cli.main, spanwise.cli.generate, spanwise.cli.chat, spanwise.cli.serve;"
        "import spanwise.utils.machine; spanwise.EngineArgs('any'); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"asyncio", "numpy", "psutil", "pydantic", "torch", "yaml"} & set(loaded)


def test_available_memory_is_read_with_or_without_meminfo(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP", tmp_path / "absent")
    monkeypatch.setattr(machine, "MEMINFO", tmp_path / "meminfo")
    assert machine.available_memory() > 1 << 20
    (tmp_path / "meminfo").write_text("MemTotal: 8 kB\nMemAvailable:   3 kB\nHugePages_Total: 0\n")
    assert machine.available_memory() == 3 << 10
