"""A snapshot of an engine's load."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerStats:
    num_running_reqs: int = 0
    """Requests that hold KV blocks."""
    num_waiting_reqs: int = 0
    """Requests that are queued and hold none."""
    kv_cache_usage: float = 0.0
    """The fraction of the KV cache that running requests hold, from 0 to 1."""
    num_preemptions: int = 0
    """How often a sequence has been preempted since the engine started."""
