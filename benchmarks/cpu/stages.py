"""Where a step's time goes, from an XLA profile."""

import re
import tempfile
from collections import Counter
from pathlib import Path

import jax

from benchmarks.cpu.bare_step import BareStep
from jaxserve.profiling import profile_into

STAGES = (
    *("unpack", "embed", "qkv", "rope", "write_kv", "attention", "attention_output", "mlp"),
    *("logits", "cutoff", "draw"),
)
_INSTRUCTION = re.compile(r'%?([\w.-]+) = .*op_name="([^"]*)"')


def stage_shares(step: BareStep) -> dict[str, float]:
    """Each named scope's share of the time that the step's ops take."""
    stage_of = {}
    for command in {command[:2]: command for command in step.commands}.values():
        text = step.executor.compiled(command).as_text() or ""
        for op, path in _INSTRUCTION.findall(text):
            stage = next((scope for scope in path.split("/") if scope in STAGES), "other")
            stage_of[f"jit_{command.program}_{command.size}", op] = stage

    nanoseconds: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        with profile_into(Path(folder)):
            step.seconds()
        [trace] = Path(folder).rglob("*.xplane.pb")
        for plane in jax.profiler.ProfileData.from_file(str(trace)).planes:
            for event in (event for line in plane.lines for event in line.events):
                # A branch's own event spans those of the ops within it.
                if "hlo_op" in (stats := dict(event.stats)) and not event.name.startswith("cond"):
                    stage = stage_of.get((stats["hlo_module"], stats["hlo_op"]), "other")
                    nanoseconds[stage] += event.duration_ns
    return {stage: nanoseconds[stage] / nanoseconds.total() for stage in [*STAGES, "other"]}
