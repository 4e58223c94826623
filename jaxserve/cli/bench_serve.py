"""jaxserve bench serve"""

import asyncio
import json
import math
import os
import sys
import time
import uuid
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from jaxserve.bench.exchange import Target
from jaxserve.bench.load import Run, run_load, served_models
from jaxserve.bench.replay import trace_arrivals, trace_requests
from jaxserve.bench.report import claim_file, print_result, save_result
from jaxserve.bench.summary import LATENCIES, Result, details, parse_goodput, summarize
from jaxserve.bench.workload import BenchError, arrival_times
from jaxserve.cli.dataset_flags import Dataset
from jaxserve.errors import StartupError
from jaxserve.models.files import SMALL_FILES, locate
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.traces.trace import read_trace
from jaxserve.utils.flags import Flag, count


@dataclass(frozen=True, kw_only=True)
class Server:
    backend: Literal["openai", "openai-chat", "vllm"] = "openai"
    base_url: Annotated[str | None, Flag("In place of --host and --port.", "URL")] = None
    host: str = "127.0.0.1"
    port: int = 8000
    endpoint: Annotated[str | None, Flag("Default: the backend's.", "PATH")] = None
    header: Annotated[list[str] | None, Flag("HTTP headers.", "KEY=VALUE")] = None
    model: Annotated[str | None, Flag("Default: the first that the server lists.")] = None
    served_model_name: Annotated[str | None, Flag("Its name in requests, if another.")] = None
    tokenizer: Annotated[str | None, Flag("Default: the model's.")] = None
    trust_remote_code: Annotated[bool, Flag("Has no effect.")] = False

    def connect(self) -> tuple[Target, str, str]:
        """Where to send requests, and the names of the model and its tokenizer."""
        is_chat = self.backend == "openai-chat"
        host = f"[{self.host}]" if ":" in self.host else self.host
        url = (self.base_url or f"{host}:{self.port}").rstrip("/")
        headers = _pairs("--header", self.header)
        if key := os.environ.get("OPENAI_API_KEY"):
            headers.setdefault("Authorization", f"Bearer {key}")
        target = Target(
            base_url=(url if "://" in url else f"http://{url}").removesuffix("/v1"),
            endpoint=self.endpoint or ("/v1/chat/completions" if is_chat else "/v1/completions"),
            is_chat=is_chat,
            model="",
            headers=headers,
        )
        cards = asyncio.run(served_models(target))
        if not (self.model or cards):
            raise BenchError(f"{target.base_url} lists no model: give --model")
        model = self.model or cards[0].get("root") or cards[0]["id"]
        name = self.served_model_name or self.model or cards[0]["id"]
        return replace(target, model=name), model, self.tokenizer or model


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: Annotated[float | None, Flag("Default: the server's.", "X")] = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: Annotated[bool, Flag("Always on for made-up prompts.")] = False
    extra_body: Annotated[str, Flag("More fields for each request.", "JSON")] = "{}"

    def body(self, must_ignore_eos: bool) -> dict[str, Any]:
        fields: dict[str, Any] = vars(self) | {
            "ignore_eos": self.ignore_eos or must_ignore_eos or None
        }
        del fields["extra_body"]
        try:
            extra = {**json.loads(self.extra_body)}
        except (ValueError, TypeError) as error:
            raise BenchError(f"--extra-body must be a JSON object: {error}") from error
        return {name: value for name, value in fields.items() if value is not None} | extra


@dataclass(frozen=True, kw_only=True)
class Reporting:
    percentile_metrics: Annotated[str, Flag("Latencies to report.")] = ",".join(LATENCIES)
    metric_percentiles: Annotated[str, Flag("Their percentiles.")] = "50,95,99"
    goodput: Annotated[list[str] | None, Flag("On ttft, tpot and e2el.", "NAME:MS")] = None
    save_result: Annotated[bool, Flag("Write the result as JSON.")] = False
    save_detailed: Annotated[bool, Flag("With each request.")] = False
    result_dir: Path = Path()
    result_filename: str | None = None
    label: Annotated[str | None, Flag("Names the run, and its line in a plot.")] = None
    metadata: Annotated[list[str] | None, Flag("Added to the result.", "KEY=VALUE")] = None

    def summary_options(self) -> tuple[dict[str, float], list[str], list[float]]:
        names = self.percentile_metrics.replace(",", " ").split()
        shares = self.metric_percentiles.replace(",", " ").split()
        if not set(names) <= LATENCIES.keys():
            raise BenchError(f"--percentile-metrics must be among {','.join(LATENCIES)}")
        if not all(s.replace(".", "", 1).isdecimal() and float(s) <= 100 for s in shares):
            raise BenchError("--metric-percentiles must be numbers from 0 to 100")
        return parse_goodput(self.goodput or ()), names, list(map(float, shares))

    def result_path(self, default_name: str) -> Path | None:
        if not (self.save_result or self.save_detailed or self.result_filename):
            return None
        claim_file(
            path := self.result_dir / (self.result_filename or default_name.replace("/", "-"))
        )
        return path


def serve(
    *,
    server: Server,
    dataset: Dataset,
    trace: Annotated[Path | None, Flag("Replay this, in place of a data set.", "FILE")] = None,
    request_rate: Annotated[float, Flag("Requests a second.", "X")] = math.inf,
    burstiness: Annotated[float, Flag("1 is Poisson, and less is burstier.", "X")] = 1,
    max_concurrency: Annotated[int | None, count("Most requests open at once.")] = None,
    num_warmups: Annotated[int, count("Untimed requests to send first.", least=0)] = 0,
    seed: Annotated[int, count("Decides lengths, order and arrivals.", least=0)] = 0,
    warm_cache: Annotated[bool, Flag("Let earlier runs' prefixes hit.")] = False,
    profile: Annotated[
        bool, Flag("Have the server record a profile, in its --profile-dir.")
    ] = False,
    disable_tqdm: Annotated[bool, Flag("Show no progress.")] = False,
    sampling: Sampling,
    reporting: Reporting,
) -> None:
    """Measure any OpenAI-compatible server under load."""
    options, metadata = reporting.summary_options(), _pairs("--metadata", reporting.metadata)
    if trace:
        if replace(dataset, num_prompts=None) != Dataset():
            raise BenchError("--trace takes no data set flag but --num-prompts")
        entries = read_trace(trace)[: dataset.num_prompts]
        arrivals = trace_arrivals(entries, None if math.isinf(request_rate) else request_rate)
        is_made_up = not any(entry.has_text for entry in entries)
    else:
        arrivals = arrival_times(dataset.size, request_rate, burstiness, seed)
        is_made_up = dataset.is_synthetic
    body = sampling.body(must_ignore_eos=is_made_up)
    target, model, tokenizer_name = server.connect()
    # Made-up prompts are fresh anyway, and a strict server refuses a field that it doesn't know.
    needs_salt = not (warm_cache or is_made_up)
    target = replace(target, body=body, cache_salt=uuid.uuid4().hex if needs_salt else None)
    date, label = time.strftime("%Y%m%d-%H%M%S"), reporting.label or server.backend
    concurrency = f"-concurrency{max_concurrency}" if max_concurrency else ""
    path = reporting.result_path(
        f"{label}-{request_rate}qps{concurrency}-{Path(model).name}-{date}.json"
    )

    tokenizer = _load_tokenizer(tokenizer_name)
    text_seed = seed if warm_cache else None
    if trace:
        requests = trace_requests(entries, tokenizer, text_seed)
        warmups = trace_requests(entries[:num_warmups], tokenizer, None)
    else:
        requests, warmups = dataset.requests(tokenizer, seed, text_seed, target.is_chat), []
        if num_warmups:
            few = replace(dataset, num_prompts=num_warmups)
            warmups = few.requests(tokenizer, seed + 1, None, target.is_chat)
    run = asyncio.run(
        run_load(
            target,
            requests,
            arrivals,
            max_concurrency=max_concurrency,
            warmups=warmups,
            profile=profile,
            shows_progress=not disable_tqdm,
        )
    )
    for reply in run.replies:
        if reply.output_len is None:  # The server sent no usage.
            reply.output_len = len(tokenizer.encode(reply.text, add_special_tokens=False))

    result: Result = {
        "date": date,
        "backend": server.backend,
        "endpoint_type": server.backend,
        "label": reporting.label,
        "model_id": model,
        "tokenizer_id": tokenizer_name,
        "num_prompts": len(requests),
        "request_rate": "inf" if math.isinf(request_rate) else request_rate,
        "burstiness": "inf" if math.isinf(burstiness) else burstiness,
        "max_concurrency": max_concurrency,
    }
    result = metadata | result | summarize(run, *options)
    print_result(result)
    if path:
        save_result(result | details(run) if reporting.save_detailed else result, path)
    _report_failures(run)


def _load_tokenizer(name: str) -> Tokenizer:
    try:
        return Tokenizer(locate(name, SMALL_FILES))
    except StartupError as error:
        raise BenchError(f"{error}. --tokenizer names the tokenizer to count with") from error


def _report_failures(run: Run) -> None:
    errors = Counter(reply.error for reply in run.replies if reply.error)
    for error, times in errors.most_common(3):
        print(f"{times} failed: {error!r}", file=sys.stderr)
    if any("cache_salt" in error for error in errors):
        print("--warm-cache sends no cache_salt", file=sys.stderr)
    if errors.total() == len(run.replies):
        raise BenchError("every request failed")


def _pairs(flag: str, items: list[str] | None) -> dict[str, Any]:
    if bad := [item for item in items or () if "=" not in item]:
        raise BenchError(f"{flag} takes KEY=VALUE, not {bad[0]!r}")
    return dict(item.split("=", 1) for item in items or ())
