"""Where a step's time goes, from an XLA profile."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks.bare_step import BareStep
from jaxserve.utils.profiling import profile_into

STAGES = (
    *("unpack", "embed", "norm", "qkv", "rope", "write_kv", "attention", "attention_output"),
    *("convolution", "recurrence", "mlp", "logits", "cutoff", "draw"),
)
_INSTRUCTION = re.compile(r'%?([\w.-]+) = (.*)op_name="([^"]*)"')
_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.-]+) \(.*\{\n((?: .*\n)*)", re.MULTILINE)
_FUSION = re.compile(r" fusion\(.*calls=%?([\w.-]+)")


def stage_shares(step: BareStep) -> dict[str, float]:
    """Each named scope's share of the time that the step's ops take."""
    stage_of: dict[tuple[str | None, str], str] = {}
    for command in {command[:2]: command for command in step.commands}.values():
        text = step.executor.compiled(command).as_text() or ""
        for op, stage in _stages_of_ops(text):
            stage_of[f"jit_{command.program}_{command.size}", op] = stage

    nanoseconds: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        with profile_into(Path(folder)):
            step.seconds()
        [trace] = Path(folder).rglob("*.xplane.pb")
        for event in _op_events(trace):
            stats = dict(event.stats)
            # A branch's or a loop's own event spans those of the ops within it.
            if "hlo_op" in stats and not event.name.startswith(("cond", "while")):
                stage = stage_of.get((stats.get("hlo_module"), stats["hlo_op"]), "other")
                nanoseconds[stage] += event.duration_ns
    return {stage: nanoseconds[stage] / nanoseconds.total() for stage in [*STAGES, "other"]}


def _stages_of_ops(hlo: str) -> Iterator[tuple[str, str]]:
    """A fusion is named for its last op, often a mere addition. It counts as what most of it is."""
    within: dict[str, Counter[str]] = {}
    for computation, body in _COMPUTATION.findall(hlo):  # Each comes before those that call it.
        within[computation] = Counter()
        for op, call, path in _INSTRUCTION.findall(body):
            stage = next((scope for scope in path.split("/") if scope in STAGES), "other")
            if (fusion := _FUSION.search(call)) and within[fusion[1]]:
                [(stage, _)] = within[fusion[1]].most_common(1)
            if stage != "other":
                within[computation][stage] += 1
            yield op, stage


def _op_events(trace: Path) -> Iterator[Any]:
    """A GPU's kernels are on its streams. The host's events for them are only their launches."""
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    lines = [line for plane in planes for line in plane.lines]
    streams = [line for line in lines if line.name.startswith("Stream")]
    return (event for line in streams or lines for event in line.events)
