"""From a trace and targets to `serve.yaml` and a report. It leaves the device to its servers."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from jaxserve.config import EngineConfig
from jaxserve.engine.startup import describe_model, load_tokenizer
from jaxserve.errors import InputFileError, StartupError
from jaxserve.runner.memory import measure_host
from jaxserve.traces.trace import read_trace, tokenise
from jaxserve.tuning.hit_rate import hit_rate
from jaxserve.tuning.journal import Journal
from jaxserve.tuning.measure import Measurer
from jaxserve.tuning.parts import LEAST_REQUESTS
from jaxserve.tuning.report import render_report
from jaxserve.tuning.search import Outcome, Search
from jaxserve.tuning.settings import as_yaml, changed_settings
from jaxserve.tuning.slo import Slo
from jaxserve.tuning.spoilers import find_spoilers
from jaxserve.utils.checks import require_local

logger = logging.getLogger(__name__)

_OFFLOAD_SHARE = 0.2  # Of the host's memory.
_FOR_TRIALS = 0.97  # Of the time. The rest is for starting, and for the report.


def tune(
    config: EngineConfig, trace: Path, slos: Sequence[Slo], minutes: float, folder: Path
) -> Outcome:
    require_local(folder)
    whole, (files, _, spec) = read_trace(trace), describe_model(config)
    if (tokenizer := load_tokenizer(config, files)) is None:
        raise StartupError("tune needs the model's tokenizer, to make prompts")
    longest = max(config.max_model_len or 0, 0) or spec.max_positions
    entries = [e for e in (tokenise(entry, tokenizer) for entry in whole) if e.length <= longest]
    if too_long := len(whole) - len(entries):
        logger.warning("Leaving out %d requests of more than %d tokens", too_long, longest)
    if len(entries) < 2 * LEAST_REQUESTS:
        raise InputFileError(
            f"{trace} has {len(entries)} requests that fit, and tune needs {2 * LEAST_REQUESTS}"
        )

    given = changed_settings(config)
    question = hashlib.sha256(repr((config.model, given, slos)).encode() + trace.read_bytes())
    journal = Journal(folder, question.hexdigest(), 60 * minutes * _FOR_TRIALS)
    measurer = Measurer(config.model, entries, tokenizer, journal, folder)
    offload_gib = round(_OFFLOAD_SHARE * measure_host().total / 2**30, 1)
    outcome = Search(measurer, given, slos, offload_gib).run()

    (folder / "serve.yaml").write_text(yaml := as_yaml(config.model, outcome.settings))
    report = render_report(
        outcome,
        slos,
        entries,
        model=config.model,
        trace=trace.name,
        yaml=yaml,
        parts=measurer.parts,
        too_long=too_long,
        minutes=journal.seconds_spent / 60,
        hit_rate=hit_rate(entries, config.block_size),
        spoilers=find_spoilers(entries, tokenizer, config.block_size),
    )
    (folder / "report.html").write_text(report, "utf-8", errors="replace")
    return outcome
