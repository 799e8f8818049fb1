"""The small helpers that vLLM's scripts import."""

import enum
import gc
import ipaddress
import os
import socket
import uuid
from collections.abc import Sequence
from typing import Any, Literal

import psutil

from spanwise.kernels.memory import release_gpu_memory

SHOWN_VALUES = 4

PoolingTask = Literal["embed", "classify", "token_embed", "token_classify", "plugin"]


class UsageContext(enum.StrEnum):
    """What vLLM labels its usage statistics with. Spanwise sends none."""

    UNKNOWN_CONTEXT = enum.auto()
    LLM_CLASS = enum.auto()
    API_SERVER = enum.auto()
    OPENAI_API_SERVER = enum.auto()
    OPENAI_BATCH_RUNNER = enum.auto()
    ENGINE_CONTEXT = enum.auto()


def random_uuid() -> str:
    return uuid.uuid4().hex


def print_embeddings(embeds: Sequence[Any], prefix: str = "Embeddings") -> None:
    shown = [*map(repr, embeds[:SHOWN_VALUES]), *["..."] * (len(embeds) > SHOWN_VALUES)]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")


def get_ip() -> str:
    """`VLLM_HOST_IP`, or else this machine's first IPv4 address, preferring one that others can reach."""
    found = [own.address for each in psutil.net_if_addrs().values() for own in each if own.family == socket.AF_INET]
    return os.environ.get("VLLM_HOST_IP") or min(found, key=lambda own: ipaddress.ip_address(own).is_loopback)


def get_open_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def release_memory(shutdown_ray: bool = False) -> None:
    """Frees the engines that were dropped. Each ends its own ranks, and any Ray cluster that it started."""
    gc.collect()
    release_gpu_memory()
