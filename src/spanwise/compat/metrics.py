"""The engine's Prometheus metrics, as the objects that vLLM's `get_metrics` gives."""

from dataclasses import dataclass

from spanwise.engine.prometheus import EngineMetrics
from spanwise.engine.stat_logger import StatLogger


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    """A counter for each draft position. Spanwise reports none."""

    values: list[int]


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]
    """By each upper bound, how many values were at most that."""


def snapshot(stat_logger: StatLogger) -> list[Metric]:
    if not isinstance(stat_logger, EngineMetrics):
        raise RuntimeError("get_metrics needs an engine that keeps them: pass disable_log_stats=False.")
    found: list[Metric] = []
    for family in stat_logger.collect():
        samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
        if family.type == "histogram":
            *buckets, count, total = samples
            bounds = {own.labels["le"]: int(own.value) for own in buckets}
            found.append(Histogram(family.name, count.labels, int(count.value), total.value, bounds))
        elif family.type == "counter":
            found += [Counter(family.name, own.labels, int(own.value)) for own in samples]
        else:
            found += [Gauge(family.name, own.labels, own.value) for own in samples]
    return found
