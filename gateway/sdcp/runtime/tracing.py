"""OpenTelemetry traces. They are off unless the standard variables name a collector.

The front end starts a span for each request. Every call between gateways that follows from it
carries the W3C `traceparent` header, and becomes a span of the gateway that serves it. A task
inherits the span that it was started in, so a session's later rounds stay in its trace. No span
holds text or tokens, which is also why none records an exception's message.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

log = logging.getLogger(__name__)

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_PROTOCOLS = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_FLUSH_MS = 2000
_W3C = TraceContextTextMapPropagator()

_provider: "TracerProvider | None" = None
_tracer: trace.Tracer | None = None


def _is_wanted() -> bool:
    if not any(map(os.environ.get, _ENDPOINTS)) or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return False
    chosen = next(filter(os.environ.get, _PROTOCOLS), None)
    if chosen and os.environ[chosen] != "http/protobuf":
        # This is no error, because a platform may set these variables for every program.
        log.warning("no traces are sent: %s must be http/protobuf, or unset", chosen)
        return False
    return True


def start(role: str, instance: str) -> None:
    global _provider, _tracer
    if not _is_wanted():
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    own = Resource.create({"service.name": f"sdcp-{role}", "service.instance.id": instance})
    _provider = TracerProvider(
        resource=own.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
    )
    _provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _tracer = _provider.get_tracer("sdcp")


def is_on() -> bool:
    return _tracer is not None


def flush() -> None:
    if _provider:
        _provider.force_flush(_FLUSH_MS)


def outgoing_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    if _tracer:
        _W3C.inject(headers)
    return headers


@contextmanager
def serving(name: str, headers: Mapping[str, str]) -> Iterator[trace.Span]:
    """Open a span for a request, under the caller's span if the headers name one."""
    if _tracer is None:
        yield trace.INVALID_SPAN
        return
    with _tracer.start_as_current_span(
        name,
        _W3C.extract(headers, Context()),
        trace.SpanKind.SERVER,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        yield span


def describe(span: trace.Span, status: int, facts: Mapping[str, Any]) -> None:
    span.set_attribute("http.response.status_code", status)
    span.set_attributes({f"sdcp.{name}": fact for name, fact in facts.items() if fact is not None})
    if status >= 500 or facts.get("outcome") == "failed":
        span.set_status(trace.StatusCode.ERROR)
