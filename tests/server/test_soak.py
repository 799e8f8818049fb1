"""The soak test's short form, and proof that its checks can fail."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import soak
import soak_mix

SABOTEURS = """
import random
from spanwise.runner.runner import ModelRunner
from spanwise.cache.block_pool import BlockPool

kept, release = [], BlockPool.release

def noisy():
    return lambda ids, logits: logits * random.uniform(1, 1.001)

def leaking():
    kept.append(b"x" * (4 << 20))
    return lambda ids, logits: logits

def crashing():
    ModelRunner.execute = None
    return lambda ids, logits: logits

def holding():
    BlockPool.release = lambda pool, blocks: release(pool, blocks if kept else kept.extend(blocks[:1]) or blocks[1:])
    return lambda ids, logits: logits
"""


@pytest.mark.native
def test_a_short_soak():
    report = soak.soak(requests=80, clients=24, seed=0)
    assert not report.failures(), report
    assert report.sent.keys() == (soak_mix.GOOD.keys() | soak.HABITS.keys()) - {"good"}
    assert report.compared > 40


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"server_errors": ["#1"]}, "server errors"),
        ({"wrong_statuses": ["#1"]}, "wrong statuses"),
        ({"differing": ["#1"]}, "lone runs"),
        ({"still_held": 0.01}, "still held"),
        ({"resident_mib": [100, 200, 210, 220]}, "Memory grew"),
        ({"preemptions": 0}, "preempted"),
    ],
)
def test_each_fault_fails_the_report(fault, named):
    healthy = soak.Report(preemptions=1, resident_mib=[100, 200, 201, 202])
    assert not healthy.failures()
    (failure,) = replace(healthy, **fault).failures()
    assert named in failure


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saboteur", "named"),
    [("noisy", "lone runs"), ("leaking", "Memory grew"), ("crashing", "server errors"), ("holding", "still held")],
)
def test_a_sabotaged_server_fails(monkeypatch, tmp_path, saboteur, named):
    (tmp_path / "saboteurs.py").write_text(SABOTEURS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    flags, registered = soak_mix.server_flags, ["--logits-processors", f"bad=saboteurs:{saboteur}"]
    monkeypatch.setattr(soak_mix, "server_flags", lambda folder: flags(folder) + registered)
    monkeypatch.setattr(
        soak_mix, "GOOD", {"bad": lambda random: soak_mix.completion(random, logits_processors=["bad"])}
    )
    monkeypatch.setattr(soak, "SECONDS_TO_SETTLE", 2)
    assert any(named in failure for failure in soak.soak(requests=40, clients=8, seed=0).failures())
