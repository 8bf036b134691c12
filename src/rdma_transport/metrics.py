"""Prometheus metrics for all the endpoints of this process: `REGISTRY.register(Collector())`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import rdma_transport as rt

try:
    from prometheus_client import registry
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )
    from prometheus_client.utils import floatToGoString
except ImportError as error:
    raise ImportError(
        f"rdma_transport.metrics needs prometheus_client ({error}): "
        "pip install 'rdma_transport[metrics]'",
        name=error.name,
    ) from error

__all__ = ["Collector"]

_PREFIX = "rdma_transport_"
_Totals = Mapping[str, Mapping[str, Any]]


class Collector(registry.Collector):
    """A collector for prometheus_client, which reads `rdma_transport.totals()` at each scrape."""

    def collect(self) -> Iterable[Metric]:
        totals = rt.totals()
        return [*_of_ops(totals["ops"]), *_of_transports(totals["transports"]), *_others(totals)]

    def describe(self) -> Iterable[Metric]:
        """With this, every registry refuses a second collector, which would repeat each series."""
        return self.collect()


def _by_label(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, int],
) -> Metric:
    family = kind(_PREFIX + name, meaning, labels=[label])
    for text, value in values.items():
        family.add_metric([text], value)
    return family


def _column(totals: _Totals, field: str) -> dict[str, int]:
    return {name: counts[field] for name, counts in totals.items()}


def _of_ops(ops: _Totals) -> Iterator[Metric]:
    errors = CounterMetricFamily(
        _PREFIX + "transfer_errors_total", "Transfers that failed.", labels=["op", "error"]
    )
    times = HistogramMetricFamily(
        _PREFIX + "transfer_duration_seconds", "Time taken by successful transfers.", labels=["op"]
    )
    ended = {}
    for op, counts in ops.items():
        for error, count in counts["errors"].items():
            errors.add_metric([op, error], count)
        bounds = map(floatToGoString, counts["times"])
        buckets = zip(bounds, itertools.accumulate(counts["times"].values()), strict=True)
        times.add_metric([op], list(buckets), counts["seconds"])
        ended[op] = sum(counts["times"].values()) + sum(counts["errors"].values())
    yield _by_label(
        CounterMetricFamily, "transfers_total", "Transfers that ended, either way.", "op", ended
    )
    yield errors
    yield times
    pending = _column(ops, "pending")
    yield _by_label(
        GaugeMetricFamily, "pending_transfers", "Transfers that have not ended.", "op", pending
    )


def _of_transports(transports: _Totals) -> Iterator[Metric]:
    for kind, name, meaning, field in (
        (CounterMetricFamily, "sent_bytes_total", "Bytes of tensors sent.", "bytes_sent"),
        (
            CounterMetricFamily,
            "received_bytes_total",
            "Bytes of tensors received.",
            "bytes_received",
        ),
        (GaugeMetricFamily, "links", "Links to members and guests.", "links"),
    ):
        yield _by_label(kind, name, meaning, "transport", _column(transports, field))


def _others(totals: Mapping[str, Any]) -> Iterator[Metric]:
    yield CounterMetricFamily(
        _PREFIX + "lost_peers_total",
        "Peers that died, froze or were cut off.",
        totals["lost_peers"],
    )
    for name, meaning in (
        ("buffered_bytes", "Memory held by copies of sends that nobody has asked for."),
        ("lanes", "Cards in use, counted once for each link."),
        ("lanes_down", "Lanes whose port or path is down."),
    ):
        yield GaugeMetricFamily(_PREFIX + name, meaning, totals[name])
    yield GaugeMetricFamily(_PREFIX + "endpoints", "Open endpoints.", len(rt.endpoints()))
