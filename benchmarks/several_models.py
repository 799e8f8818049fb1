"""Measures three models in one server against a server each: their memory, and a chat's speed beside idle models."""

import argparse
import contextlib
import functools
import json
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil
from turns import SETTLING_SECONDS, medians_in_turns

QUESTION = "How does a lighthouse keeper spend the night?"
DOCUMENTS = [f"On night {night}, the keeper climbed the stairs and wrote the weather in a book." for night in range(16)]


class Server(NamedTuple):
    url: str
    process: psutil.Process

    def send(self, route: str, **body: Any) -> Any:
        data = json.dumps(body).encode() if body else None
        return urllib.request.urlopen(
            urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        )

    def post(self, route: str, **body: Any) -> Any:
        with self.send(route, **body) as reply:
            return json.load(reply)


@contextlib.contextmanager
def serving(*models: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "spanwise", "serve", *models, f"--port={port}", "--uvicorn-log-level=warning"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            server = Server(f"http://127.0.0.1:{port}", psutil.Process(process.pid))
            while True:
                if process.poll() is not None:
                    sys.exit(f"The server for {', '.join(models)} did not start.")
                with contextlib.suppress(OSError), server.send("/health"):
                    break
                time.sleep(0.01)
            yield server
        finally:
            process.terminate()


def chat(server: Server, tokens: int, number: int) -> dict[str, float]:
    """Streams one reply. Each round asks another question, so that its prompt is not cached."""
    time.sleep(SETTLING_SECONDS)
    body = {"messages": [{"role": "user", "content": f"{number}. {QUESTION}"}], "stream": True, "temperature": 0}
    began = time.perf_counter()
    with server.send("/v1/chat/completions", max_tokens=tokens, ignore_eos=True, logprobs=True, **body) as reply:
        times = [time.perf_counter() for line in reply if b'"logprob"' in line]
    return {"first": times[0] - began, "rate": (tokens - 1) / (times[-1] - times[0]), "whole": times[-1] - began}


def embed(server: Server) -> float:
    began = time.perf_counter()
    server.post("/v1/embeddings", input=QUESTION)
    return time.perf_counter() - began


def embed_during_chat(server: Server, tokens: int) -> float:
    body = {"messages": [{"role": "user", "content": QUESTION}], "stream": True, "ignore_eos": True}
    with server.send("/v1/chat/completions", max_tokens=tokens, logprobs=True, **body) as reply:
        next(line for line in reply if b'"logprob"' in line)
        seconds = embed(server)
        reply.read()
    return seconds


def mebibytes(*servers: Server) -> float:
    """Proportional set sizes, in which a page that several of the processes share counts once."""
    return sum(server.process.memory_full_info().pss for server in servers) / 2**20


def memory_after_use(chatting: Server, embedding: Server, ranking: Server, tokens: int) -> float:
    chat(chatting, tokens, -1)
    embedding.post("/v1/embeddings", input=DOCUMENTS)
    ranking.post("/v1/rerank", query=QUESTION, documents=DOCUMENTS)
    return mebibytes(*{chatting, embedding, ranking})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--embed", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rerank", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--tokens", type=int, default=128, help="of each reply")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    models = args.chat, args.embed, args.rerank

    # Memory is measured with nothing else running, or each side would be credited with the other's shared libraries.
    with contextlib.ExitStack() as stack:
        apart = memory_after_use(*(stack.enter_context(serving(model)) for model in models), args.tokens)
    with serving(*models) as shared:
        together = memory_after_use(shared, shared, shared, args.tokens)
        print(f"Memory: {together:.0f} MiB in one server, and {apart:.0f} MiB in three ({together / apart:.0%})")
        with serving(args.chat) as alone:
            chat(alone, args.tokens, -1)
            turns = [functools.partial(chat, server, args.tokens) for server in (alone, shared)]
            results = medians_in_turns(turns, args.rounds)
        for name, result in zip(("alone", "beside idle models"), results, strict=True):
            print(f"A chat {name}: {result['rate']:.1f} tokens/s, the first after {1000 * result['first']:.1f} ms")
        pairs = [(embed(shared), embed_during_chat(shared, args.tokens)) for _ in range(args.rounds)]
        idle, busy = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
        whole = 1000 * results[1]["whole"]
        print(f"An embedding: {idle:.1f} ms, and {busy:.1f} ms during a reply that takes {whole:.0f} ms")


if __name__ == "__main__":
    main()
