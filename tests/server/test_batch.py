"""`spanwise run-batch`, against the offline engine."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwise.cli.main import main
from spanwise.engine.engine import Engine
from spanwise.server.batch import files as batch_files
from spanwise.server.batch import runner as batch
from spanwise.server.batch.files import ResultsFile, read_lines
from tests.support import serving
from tests.support.serving import CHAT, COMPLETE, strict_json, wait_for
from tests.support.tiny import greedy, run

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
HELLO = [{"role": "user", "content": "The weather in 太阳?"}]


def request(custom_id, url=COMPLETE, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def samples(count, **body):
    """One prompt many times, with no seed."""
    return [request(f"s{at}", **{"prompt": "The", "max_tokens": 8, "ignore_eos": True} | body) for at in range(count)]


class Job:
    def __init__(self, folder, path):
        self.source, self.destination = path / "in.jsonl", path / "out.jsonl"
        self.arguments = ["run-batch", "-i", self.source, "-o", self.destination, "--model", folder, "--dtype=float32"]
        self.arguments += ["--kv-cache-memory-bytes=8M", *serving.PROCESSORS]

    def write(self, lines):
        self.source.write_text("".join(line + "\n" for line in lines))

    def run(self, *flags, lines=None):
        if lines is not None:
            self.write(lines)
        return main([*map(str, self.arguments), *map(str, flags)])

    def results(self):
        return [strict_json(line) for line in self.destination.read_text().splitlines()]

    def answers(self, first=0):
        return [(result["custom_id"], result["response"]["body"]["choices"]) for result in self.results()[first:]]


@pytest.fixture
def job(folder, tmp_path):
    return Job(folder, tmp_path)


def test_each_route_equals_the_offline_engine(job, llm, capsys):
    texts = ["The keeper", "A book"]
    lines = [
        request("chat", CHAT, messages=HELLO, model="tiny", **GREEDY),
        request("text", prompt=texts, **GREEDY),
        request("rows", prompt_embeds=serving.wire(llm.embed_tokens(texts[0])), **GREEDY),
        request("embed", "/v1/embeddings", input=texts),
        request("score", "/v1/score", text_1=texts[0], text_2=texts),
        request("rank", "/v1/rerank", query=texts[1], documents=texts),
        request("breaks\u2028a line\x85", prompt="a\u2029b", echo=True, max_tokens=0),
    ]
    assert job.run("--served-model-name", "tiny", lines=lines) == 0
    assert "7/7" in capsys.readouterr().err
    results = job.results()
    assert [result["custom_id"] for result in results] == [json.loads(line)["custom_id"] for line in lines]
    assert {(result["error"], result["response"]["status_code"]) for result in results} == {(None, 200)}
    assert len({result["id"] for result in results}) == len(lines)

    chat, text, rows, embed, score, rank, breaks = (result["response"]["body"] for result in results)
    expected = [run(llm, prompt, greedy(6)).outputs[0].text for prompt in texts]
    assert chat["choices"][0]["message"]["content"] == llm.chat(HELLO, greedy(6))[0].outputs[0].text
    assert [choice["text"] for choice in text["choices"] + rows["choices"]] == [*expected, expected[0]]
    assert [item["embedding"] for item in embed["data"]] == [r.outputs.embedding for r in llm.embed(texts)]
    assert [item["score"] for item in score["data"]] == [r.outputs.score for r in llm.score(texts[0], texts)]
    assert [item["index"] for item in rank["results"]] == [1, 0]
    assert breaks["choices"][0]["text"] == "a\u2029b"


def test_a_bad_line_is_reported_by_number_and_the_rest_run(job, capsys):
    good = json.loads(request("id", prompt="a"))
    bad = {  # a line: its custom_id in the result, the route's status, and what the message names
        '{"custom_id": "cut", "url"': (None, None, "not valid JSON"),
        "[1, 2]": (None, None, "not a JSON object"),
        json.dumps({"url": COMPLETE, "body": {}}): (None, None, "custom_id"),
        request(7, prompt="a"): (None, None, "custom_id"),
        request("first", prompt="b"): (None, None, "taken by line 1"),
        json.dumps(good | {"custom_id": "get", "method": "GET"}): ("get", None, "method"),
        json.dumps(good | {"custom_id": "body", "body": "a"}): ("body", None, "body"),
        request("stream", prompt="a", stream=True): ("stream", None, "stream"),
        request("long", prompt="a" * 3000): (None, None, "--max-body-bytes"),
        request("latin", prompt="caf\udce9"): (None, None, "UTF-8"),
        request("url", "/v1/files"): ("url", 400, "/v1/chat/completions"),
        request("heat", prompt="a", temperature=-1): ("heat", 400, "temperature"),
        request("model", prompt="a", model="\x1b[2J"): ("model", 404, "does not exist"),
        request("raises", prompt="a", logits_processors=[{"name": "say", "args": [[]]}]): ("raises", 400, "IndexError"),
        request("bytes", "/v1/embeddings", input="a", encoding_format="bytes"): ("bytes", 400, "encoding_format"),
    }
    lines = [request("first", prompt="a"), "", *bad, request("last", prompt="a")]
    job.source.write_text("\n".join(lines), errors="surrogateescape")
    assert job.run("--max-body-bytes=2000") == 3
    first, *failed, last = job.results()
    printed = capsys.readouterr().err
    assert (first["error"], last["error"], last["custom_id"]) == (None, None, "last")
    for number, (result, (custom_id, status, named)) in enumerate(zip(failed, bad.values(), strict=True), 3):
        assert (result["custom_id"], result["response"] and result["response"]["status_code"]) == (custom_id, status)
        assert result["error"]["line"] == number
        assert named in result["error"]["message"]
        assert f"Line {number}: " in printed
    assert "\x1b[2J" not in printed

    before = job.destination.read_bytes()
    assert job.run("--max-body-bytes=2000") == 3
    assert job.destination.read_bytes() == before


def test_a_killed_run_resumes_to_the_results_of_an_unbroken_one(job):
    assert job.run(lines=samples(30, logits_processors=[{"name": "slow", "args": [0.002]}])) == 0
    expected = job.answers()
    assert len({choices[0]["text"] for _, choices in expected}) == 30
    job.destination.unlink()

    command = [sys.executable, "-m", "spanwise", *job.arguments, "--max-num-seqs=1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=Path(__file__).parents[2]) as process:
        wait_for(lambda: job.destination.exists() and job.destination.read_bytes().count(b"\n") >= 2)
        process.kill()
    kept = job.destination.read_bytes()
    assert kept.count(b"\n") < 30
    assert job.run() == 0
    assert job.destination.read_bytes().startswith(kept)
    assert job.answers() == expected


@pytest.mark.parametrize(("cut", "zeros"), [(1, 0), (25, 0), (200, 0), (-1, 0), (0, 99), (25, 99)])
def test_a_result_that_was_cut_off_is_made_again(job, cut, zeros):
    job.run(lines=samples(3))
    expected, (first, second, _) = job.answers(), job.destination.read_bytes().splitlines(keepends=True)
    job.destination.write_bytes(first + second[:cut] + bytes(zeros))
    assert job.run() == 0
    assert job.answers() == expected


def test_added_lines_run_alone_and_repeat_no_sample(job):
    lines = samples(2, prompt=["The", "The"])
    job.run(lines=lines[:1])
    kept = job.destination.read_bytes()
    assert job.run(lines=lines) == 0
    assert job.destination.read_bytes().startswith(kept)
    assert len({choice["text"] for _, choices in job.answers() for choice in choices}) == 4


def test_a_full_disk_stops_the_run_and_loses_nothing(job, capsys, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # the limit would cut that short too
    job.write(samples(30))
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, hard))
    try:
        status = job.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert (status, job.destination.stat().st_size) == (1, 4000)
    assert "run again to resume" in capsys.readouterr().err
    assert job.run() == 0
    assert [custom_id for custom_id, _ in job.answers()] == [f"s{at}" for at in range(30)]


def test_no_other_file_is_harmed(job, tmp_path, capsys):
    def refused(named, *flags, lines=None):
        before = job.destination.read_bytes()
        assert job.run(*flags, lines=lines) == 1
        assert named in capsys.readouterr().err.splitlines()[-1]
        assert job.destination.read_bytes() == before

    job.run(lines=samples(2))
    refused("another input or model", "--served-model-name", "other")
    refused("does not answer line 1", lines=samples(2, prompt="A"))
    refused("does not answer any line", lines=samples(1))
    with contextlib.closing(ResultsFile(job.destination, overwrite=False)):
        refused("Another run", lines=samples(3))
    job.destination.write_text("")
    refused("no requests", lines=[""])
    job.write(samples(3))
    job.destination.write_text("notes, with no final newline")
    refused("does not answer line 1")
    job.destination.write_bytes(bytes(99) + b"data after zeros")
    refused("--overwrite")
    refused("absent", "--overwrite", "--chat-template", tmp_path / "absent")
    (tmp_path / "link").hardlink_to(job.source)
    refused("is the input", "-o", tmp_path / "link")
    refused("is not a file", "-i", tmp_path / "absent")
    refused("cannot be written", "-o", tmp_path / "absent" / "out.jsonl")
    assert job.source.read_text().splitlines() == samples(3)


def test_overwrite_starts_afresh(job):
    job.destination.write_text("notes\n")
    assert job.run("--overwrite", lines=samples(3)) == job.run("--overwrite", lines=samples(2)) == 0
    assert len(job.results()) == 2


def test_a_run_resumes_however_the_folder_is_spelled(job, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    lines = samples(4, model=f"{folder.name}/")
    for count, name in enumerate([f"{folder.name}/", folder.name, f"./{folder.name}", f"{folder}/"], 1):
        assert job.run("--model", name, lines=lines[:count]) == 0
    assert [result["response"]["body"]["model"] for result in job.results()] == [f"{folder.name}/"] * 4


def test_results_too_large_for_memory_are_written_and_resumed_or_refused(job, monkeypatch):
    monkeypatch.setattr(batch_files, "PIECE", 1000)
    monkeypatch.setattr(batch, "MAX_RESULT_BYTES_IN_MEMORY", 1000)
    lines = [request(f"n{n}", prompt=[5] * 600, prompt_logprobs=20, n=n, max_tokens=1) for n in (16384, 2, 3)]
    assert job.run(lines=lines) == 3
    whole = job.answers(1)
    job.destination.write_bytes(job.destination.read_bytes()[:-5000])
    assert job.run() == 3
    assert job.answers(1) == whole
    assert [result["response"]["status_code"] for result in job.results()] == [400, 200, 200]


def test_a_paused_input_pipe_holds_back_no_result_and_no_interrupt(job):
    os.mkfifo(job.source)
    command = [sys.executable, "-m", "spanwise", *map(str, job.arguments)]
    process = subprocess.Popen(
        command, cwd=Path(__file__).parents[2], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    with job.source.open("w") as pipe:
        print(*samples(2), sep="\n", file=pipe, flush=True)
        wait_for(lambda: job.destination.read_text().count("\n") == 2)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


def test_a_file_that_also_takes_the_log_is_refused(job, monkeypatch):
    with job.destination.open("w") as log, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", log)
        assert job.run(lines=samples(1)) == 1
    assert "also standard error" in job.destination.read_text()


def test_the_engine_stays_full_while_little_is_read_ahead(job, monkeypatch):
    steps, step = [], Engine.step

    def watched(engine):
        steps.append(len(engine.requests))
        return step(engine)

    monkeypatch.setattr(Engine, "step", watched)
    monkeypatch.setattr(batch, "MAX_WAITING", 8)
    lines = samples(60, max_tokens=4, logits_processors=[{"name": "slow", "args": [0.002]}])
    assert job.run("--max-num-seqs=12", lines=lines) == 0
    assert 12 <= max(steps) <= 12 + 8 + batch.MAX_PARSING


def test_reading_pauses_while_results_wait_for_a_slow_line(job, monkeypatch):
    held, write = [], batch._Batch._write_finished
    monkeypatch.setattr(batch._Batch, "_write_finished", lambda self: held.append(self._held_bytes) or write(self))
    monkeypatch.setattr(batch, "MAX_HELD_BYTES", 2000)
    assert job.run(lines=[*samples(1, logits_processors=["slow"]), *["not JSON"] * 500]) == 3
    assert 2000 <= max(held) < 4000
    assert len(job.results()) == 501


def test_pipes(job):
    os.mkfifo(job.source)
    os.mkfifo(job.destination)
    results = []
    ends = [lambda: job.write(samples(3)), lambda: results.extend(job.results())]
    threads = [threading.Thread(target=end, daemon=True) for end in ends]
    for thread in threads:
        thread.start()
    assert job.run() == 0
    threads[1].join()
    assert [result["custom_id"] for result in results] == ["s0", "s1", "s2"]


def read(path, data):
    path.write_bytes(data)
    return [
        (line.id, line.custom_id, line.url, line.body, line.problem) for line in read_lines(path, ["model"], None, 500)
    ]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("lines") / "in.jsonl"


@settings(max_examples=50)
@given(
    prompts=st.lists(st.text(max_size=20), max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    between=st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \r\n\t\r\n", "\n\ufeff"]),
    opens=st.booleans(),
    closes=st.booleans(),
)
def test_files_as_people_save_them(scratch, prompts, encoding, between, opens, closes):
    lines = [request(str(at), prompt=prompt) for at, prompt in enumerate(prompts)]
    clean = read(scratch, "".join(line + "\n" for line in lines).encode())
    assert [body["prompt"] for *_, body, _ in clean] == prompts
    if lines:
        assert read(scratch, (between * opens + between.join(lines) + between * closes).encode(encoding)) == clean


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["stream", "a"]), inner),
    max_leaves=4,
)
FIELDS = st.fixed_dictionaries({}, optional=dict.fromkeys(["custom_id", "method", "url", "body"], JSON))


@given(st.binary(max_size=700) | FIELDS.map(lambda fields: json.dumps(fields).encode()))
def test_a_damaged_line_is_a_problem_of_its_own(scratch, noise):
    first, last = (request(name, prompt="a").encode() for name in ("first line", "last line"))
    opening, *damaged, closing = read(scratch, b"\n".join([first, noise, last]))
    assert opening[1:] == ("first line", COMPLETE, {"prompt": "a"}, None)
    assert closing[1:] == ("last line", COMPLETE, {"prompt": "a"}, None)
    assert all(problem or (custom_id and isinstance(body, dict)) for _, custom_id, _, body, problem in damaged)
    assert len(read(scratch, noise)) <= len(noise)  # whatever encoding its first bytes suggest
