"""/metrics in Prometheus's text format, and /health. The event loop itself answers, so an answer shows it alive."""

import asyncio
import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

COUNTERS = {
    "steps": "Training steps taken",
    "messages_dropped": "Unread messages that were evicted from a full inbox",
    "chats": "Chats that this node began",
    "models_sent": "Models that it began to send",
    "models_delivered": "Those of them that arrived",
    "samples_shared": "Raw samples that it delivered",
    "sent_bytes": "Bytes given to TLS",
    "received_bytes": "Bytes taken from TLS",
    "updates_refused": "Models that were not merged, for their shape, their magnitude or their validation loss",
    "method_errors": "Times that the method failed, and was started again",
    "files_refused": "Data files that could not be used",
    "models_published": "Models that passed the check",
    "models_withheld": "Models that did not",
    "recoveries": "Rollbacks to the published model, after divergence or a collapse in validation",
}
GAUGES = {
    "peers": "Connected peers",
    "samples": "Samples that it trains on",
    "validation_samples": "Samples that it holds out",
    "validation_loss": "Of the model in training, at the latest check",
    "validation_accuracy": "Likewise",
    "position_known": "1 while it knows where it is",
    "certificate_expiry_timestamp_seconds": "When its certificate expires",
}
REASONS = (
    "certificate",
    "handshake",
    "protocol",
    "model",
    "method",
    "origin",
    "itself",
    "crowd",
    "oversized",
    "truncated",
    "malformed",
    "stalled",
)
_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_PATIENCE_S, _MOST_REQUEST_BYTES = 5, 8192


class Monitor(Collector):
    def __init__(
        self, values: Callable[[], Mapping[str, float]], refused: Mapping[str, int], trouble: Callable[[], str | None]
    ) -> None:
        self._values, self._refused, self._trouble = values, refused, trouble
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def collect(self) -> Iterable[Metric]:
        values = self._values()
        yield from (CounterMetricFamily(f"fleetlearn_{name}", text, values[name]) for name, text in COUNTERS.items())
        yield from (GaugeMetricFamily(f"fleetlearn_{name}", text, values[name]) for name, text in GAUGES.items())
        refusals = CounterMetricFamily("fleetlearn_refused", "Connections and messages refused", labels=["reason"])
        for reason in REASONS:
            refusals.add_metric([reason], self._refused.get(reason, 0))
        yield refusals

    async def serve(self, listener: socket.socket) -> None:
        async with await asyncio.start_server(self._answer, sock=listener, limit=_MOST_REQUEST_BYTES):
            await asyncio.Event().wait()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError):
            request = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _PATIENCE_S)
            match request.replace(b"?", b" ").split()[:2]:
                case [b"GET", b"/metrics"]:
                    status, body = "200 OK", generate_latest(self._registry)
                case [b"GET", b"/health"]:
                    trouble = self._trouble()
                    status, body = "503 Service Unavailable" if trouble else "200 OK", f"{trouble or 'ok'}\n".encode()
                case _:
                    status, body = "404 Not Found", b"GET /metrics or /health\n"
            writer.write(
                f"HTTP/1.0 {status}\r\nContent-Type: {_TEXT}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
            )
