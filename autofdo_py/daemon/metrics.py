"""The daemon's totals, and serving them to Prometheus."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

from autofdo_py.support.errors import AutofdoError


def _metric(about: str) -> Any:
    return field(default=0, metadata={"about": about})


@dataclass(eq=False)
class Statistics:
    """Each field is a metric. None names a program, since any local user can fetch them."""

    windows_total: int = _metric("Windows stored.")
    failed_windows_total: int = _metric("Windows that could not be sampled or stored.")
    samples_total: int = _metric("Samples taken, wherever they fell.")
    stored_samples_total: int = _metric("Samples stored.")
    lost_records_total: int = _metric("Records that the kernel dropped.")
    unidentified_samples_total: int = _metric("Samples in files that could not be identified.")
    failed_reloads_total: int = _metric("Configurations that were refused on SIGHUP.")
    store_bytes: int = _metric("Size of the store.")
    last_window_timestamp_seconds: float = _metric("When the last stored window ended.")

    def collect(self) -> Iterator[Any]:
        """Yield the metrics, as a collector of prometheus_client does."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        for each in fields(self):
            family = CounterMetricFamily if each.name.endswith("_total") else GaugeMetricFamily
            yield family(f"autofdo_{each.name}", each.metadata["about"], getattr(self, each.name))


@contextmanager
def serve_metrics(statistics: Statistics, host: str, port: int) -> Iterator[None]:
    """Answer HTTP requests in the background, with the process's own memory and CPU time too."""
    try:
        from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
    except ImportError:
        raise AutofdoError(
            "metrics need prometheus-client; install autofdo-py[metrics], or turn them off"
        ) from None
    registry = CollectorRegistry()
    registry.register(statistics)
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, ValueError) as error:
        raise AutofdoError(f"cannot serve metrics at {host}:{port}: {error}") from error
    with server:
        try:
            yield
        finally:
            server.shutdown()
