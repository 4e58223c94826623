"""`--otlp-traces-endpoint`: an OpenTelemetry span for each prompt, under vLLM's names."""

import os
import time
from contextvars import ContextVar
from importlib import import_module
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxserve.errors import StartupError
from jaxserve.server.request_record import RequestRecord

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

_EXPORTERS = {
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
}
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_trace_headers: ContextVar[dict[str, str]] = ContextVar("trace_headers")


class NoteTraceHeaders:
    """Middleware that lets `Spans` find the caller's trace."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers, names = Headers(scope=scope), ("traceparent", "tracestate")
            _trace_headers.set({name: headers[name] for name in names if name in headers})
        await self._app(scope, receive, send)


class Spans:
    """A thread of the SDK's sends them in batches, and the last ones as the process exits."""

    def __init__(self, endpoint: str) -> None:
        exporter = open_exporter(endpoint)
        from opentelemetry.sdk.resources import SERVICE_NAME, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace import SpanKind, StatusCode
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "jaxserve"}))
        provider = TracerProvider(resource=resource)  # Not the global one, which is the caller's.
        provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = provider.get_tracer("jaxserve")
        self._find_parent = TraceContextTextMapPropagator().extract
        self._kind, self._failed = SpanKind.SERVER, StatusCode.ERROR

    def send(self, record: RequestRecord) -> None:
        """Call it once the record has ended, within the task of its HTTP request."""
        arrival = time.time() - (time.monotonic() - record.request.arrival_time)
        span = self._tracer.start_span(
            "llm_request",
            context=self._find_parent(_trace_headers.get({})),
            kind=self._kind,
            attributes=_attributes(record),
            start_time=round(arrival * 1e9),
        )
        if "error" in record.finish_reasons:
            span.set_status(self._failed)
        span.end(round((arrival + record.latencies()["e2e"]) * 1e9))


def open_exporter(endpoint: str) -> "SpanExporter":
    """It connects only when it has a span to send."""
    protocol = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), "grpc")
    if protocol not in _EXPORTERS:
        raise StartupError(f"the OTLP protocol must be grpc or http/protobuf, not {protocol!r}")
    schemes = ("grpc", "http", "https") if protocol == "grpc" else ("http", "https")
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
        is_valid = url.scheme in schemes and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:  # It isn't quoted, since a URL may hold a password.
        example = f"{schemes[0]}://HOST:PORT"
        raise StartupError(f"--otlp-traces-endpoint must be a URL, such as {example}")
    try:
        exporter = import_module(_EXPORTERS[protocol]).OTLPSpanExporter
    except ImportError as error:
        raise StartupError(
            "--otlp-traces-endpoint needs OpenTelemetry: install jaxserve with its otel extra"
        ) from error
    if protocol == "grpc":
        return exporter(url.netloc, insecure=url.scheme != "https")
    return exporter(url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl())


def _attributes(record: RequestRecord) -> dict[str, Any]:
    request = record.request
    attributes: dict[str, Any] = {
        "request.id": request.request_id,
        "request.model": record.model_name,
        "response.finish_reasons": sorted(record.finish_reasons),
        "usage.prompt_tokens": len(request.prompt_token_ids),
        "usage.completion_tokens": record.num_generated,
        "usage.cached_tokens": record.num_cached,
    }
    attributes |= {f"request.{name}": value for name, value in record.parameters().items()}
    attributes |= {f"latency.{name}": value for name, value in record.latencies().items()}
    return {f"gen_ai.{name}": _encodable(value) for name, value in attributes.items()}


def _encodable(value: Any) -> Any:
    """A seed or a priority may be beyond protobuf's 64 bits."""
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return str(value)
    return value
