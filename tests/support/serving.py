"""Starts real server processes on loopback."""

import base64
import contextlib
import io
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import openai
import requests
import torch

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def wire(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return base64.b64encode(buffer.getvalue()).decode()


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    def client(self, key="none"):
        return openai.OpenAI(base_url=self.url + "/v1", api_key=key, max_retries=0)

    def send(self, route, headers=None, **body):
        headers = {"Content-Type": "application/json", **(headers or {})}
        return requests.post(self.url + route, json.dumps(body), headers=headers, stream=True, timeout=120)

    def post(self, route, **body):
        reply = self.send(route, **body)
        assert reply.status_code == 200, reply.text
        return strict_json(reply.content)

    def stream(self, route, **body):
        reply = self.send(route, stream=True, **body)
        assert reply.status_code == 200, reply.text
        *events, done, end = reply.content.split(b"\n\n")
        assert (done, end) == (b"data: [DONE]", b"")
        return [strict_json(event.removeprefix(b"data: ")) for event in events if not event.startswith(b":")]

    def metric(self, name):
        values = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", requests.get(self.url + "/metrics").text, re.MULTILINE)
        assert values, f"no metric {name}"
        return sum(map(float, values))

    def assert_no_500(self, route, schema, **plain):
        """Tries odd values in each field that the route describes."""
        fields = requests.get(self.url + "/openapi.json").json()["components"]["schemas"][schema]["properties"]
        values = [True, -1, 10**400, 1e308, "", "x", [], [None], [[1]], [{}], {"a": []}, {"": {}}]
        with requests.Session() as session:
            for name, value in itertools.product(fields, values):
                assert session.post(self.url + route, json=plain | {name: value}).status_code in (200, 400, 404), (
                    name,
                    value,
                )

    def wait_until_idle(self):
        gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "request_memory_bytes"]
        wait_for(lambda: not any(map(self.metric, gauges)))


@contextlib.contextmanager
def serve(*arguments, **options):
    command = [sys.executable, "-m", "spanwise", "serve", *map(str, arguments), "--port", "0", "--dtype", "float32"]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=Path(__file__).parents[2], **options)
        path = Path(log.name)

        def address():
            assert process.poll() is None, path.read_text()
            return re.search(r"Serving on (\S+)\n", path.read_text())

        try:
            yield Server(wait_for(address)[1], process, path)
        finally:
            process.terminate()
            process.wait(60)


def say(ids, tokenizer):
    """A factory that servers register: a processor that makes the model say this text or these tokens."""
    ids = tokenizer.encode(ids, add_special_tokens=False) if isinstance(ids, str) else ids

    def force(output_ids, logits):
        return torch.full_like(logits, -torch.inf).index_fill(0, torch.tensor(ids[len(output_ids)]), 0)

    return force


def begin(text, tokenizer):
    """The same, for the start of an output alone."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    force = say(ids, tokenizer)
    return lambda output_ids, logits: force(output_ids, logits) if len(output_ids) < len(ids) else logits


def slow(seconds=0.05):
    return lambda output_ids, logits: time.sleep(seconds) or logits


PROCESSORS = [
    "--logits-processors",
    "say=tests.support.serving:say",
    "begin=tests.support.serving:begin",
    "slow=tests.support.serving:slow",
]


def saying(text, ending="</s>"):
    """The fields of a body that make the model say this, and then end."""
    return {"logits_processors": [{"name": "say", "args": [text + ending]}]}
