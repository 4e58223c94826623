"""One HTML page that needs no other file."""

import base64
import io
import statistics
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from jaxserve.traces.trace import Entry
from jaxserve.tuning.search import Outcome, Step
from jaxserve.tuning.settings import as_flags
from jaxserve.tuning.slo import Slo

_KEPT, _DROPPED, _TARGET = "#1a7f5a", "#a9b0b8", "#c0392b"


def render_report(
    outcome: Outcome, slos: Sequence[Slo], entries: Sequence[Entry], **facts: Any
) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"flags": as_flags, "mean": statistics.fmean}
    template = environment.from_string(
        files(__package__).joinpath("report.html").read_text("utf-8")
    )
    measured = [step for step in outcome.steps if step.trial and not step.trial.failure]
    plots = {"trials": _plot_trials(measured, slos), "trace": _plot_trace(entries)}
    return template.render(outcome=outcome, slos=slos, entries=entries, plots=plots, **facts)


def _plot_trials(steps: list[Step], slos: Sequence[Slo]) -> str:
    """A bar for each trial, and a dot for each of its runs."""
    figure = Figure(figsize=(10, 1.1 + 0.35 * len(steps)), layout="constrained")
    for axes, slo in zip(
        figure.subplots(1, 1 + len(slos), sharey=True), (None, *slos), strict=True
    ):
        for place, step in enumerate(steps):
            assert step.trial
            runs = step.trial.runs
            each = [slo.value([run]) for run in runs] if slo else step.trial.mean_latencies
            whole = slo.value(runs) if slo else statistics.fmean(each)
            axes.barh(place, whole, color=_KEPT if step.is_kept else _DROPPED)
            axes.plot(each, [place] * len(each), "k.", markersize=4)
        if slo:
            axes.axvline(slo.limit, color=_TARGET, linestyle="--")
        axes.set_title(f"{slo.name if slo else 'Mean latency'}, ms", fontsize=10)
    axes.set_yticks(range(len(steps)), [step.name for step in steps])
    axes.invert_yaxis()
    return _as_url(figure)


def _plot_trace(entries: Sequence[Entry]) -> str:
    figure = Figure(figsize=(10, 2.2), layout="constrained")
    columns = np.array([(e.input_length, e.most_output, e.seconds) for e in entries]).T
    titles = "Input tokens", "Output tokens", "Arrival, seconds"
    for axes, values, title in zip(figure.subplots(1, 3), columns, titles, strict=True):
        axes.hist(values, bins=30, range=(0, values.max() or 1), color=_KEPT)
        axes.set_title(title, fontsize=10)
    figure.supylabel("Requests", fontsize=10)
    return _as_url(figure)


def _as_url(figure: Figure) -> str:
    figure.savefig(picture := io.BytesIO(), format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
