"""Times engines in turns, each in a process of its own, since a shared machine's speed drifts."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SETTLING_SECONDS = 0.25  # for the last engine's threads to stop spinning

Ask = Callable[..., dict[str, float]]


@dataclass
class Contender:
    name: str
    python: str
    job: dict[str, Any]
    """The engine, its model and its options: see `script`."""
    variables: dict[str, str] = field(default_factory=dict)
    script: str = "engines.py"

    @contextlib.contextmanager
    def running(self) -> Iterator[tuple[dict[str, float], Ask]]:
        """Gives the figures of its start, and a function that asks it for more."""
        command, pipe = [self.python, str(Path(__file__).with_name(self.script))], subprocess.PIPE
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, env=os.environ | self.variables, text=True
            ) as process,
        ):

            def ask(**request: Any) -> dict[str, float]:
                time.sleep(SETTLING_SECONDS)
                print(json.dumps(request), file=process.stdin, flush=True)
                if not (reply := process.stdout.readline()):
                    log.seek(0)
                    sys.exit(f"{self.name} failed:\n{log.read()[-3000:]}")
                return json.loads(reply)

            yield ask(**self.job), ask


def medians_in_turns(turns: Sequence[Callable[[int], dict[str, float]]], rounds: int) -> list[dict[str, float]]:
    """Each is given the round's number. Their order is reversed in every other round."""
    results: list[list[dict[str, float]]] = [[] for _ in turns]
    for number in range(rounds):
        for index in list(range(len(turns)))[:: -1 if number % 2 else 1]:
            results[index].append(turns[index](number))
    return [{key: statistics.median(row[key] for row in own) for key in own[0]} for own in results]
