"""Sends one span to a gRPC collector of its own on loopback, and prints what arrives."""

import os
import queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from jaxserve import SamplingParams
from jaxserve.server.request_record import RequestRecord
from jaxserve.server.spans import Spans


class Collector(queue.SimpleQueue):
    def Export(self, request, context):
        self.put(request.resource_spans[0])
        return trace_service_pb2.ExportTraceServiceResponse()


if __name__ == "__main__":
    os.environ |= {"OTEL_BSP_SCHEDULE_DELAY": "10", "no_proxy": "127.0.0.1"}
    os.environ.pop("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", None)
    server, collector = grpc.server(ThreadPoolExecutor(1)), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    request = SimpleNamespace(
        request_id="a",
        params=SamplingParams(),
        prompt_token_ids=[1],
        max_len=2,
        priority=0,
        lora=None,
        arrival_time=0,
    )
    record = RequestRecord(request, "model")
    record.end("abort")
    Spans(f"grpc://127.0.0.1:{port}").send(record)
    arrived = collector.get(timeout=120)
    names = {a.key: a.value.string_value for a in arrived.resource.attributes}
    print(names["service.name"], arrived.scope_spans[0].spans[0].name)
    server.stop(None)
