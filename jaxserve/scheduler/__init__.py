"""Decides what each step computes. Plain Python: it never sees an array."""

from jaxserve.scheduler.drafts import DraftTokens
from jaxserve.scheduler.plan import Admission, Restore, ScheduledChunk, Scoring, StepPlan
from jaxserve.scheduler.scheduler import Scheduler
from jaxserve.scheduler.sequence import FinishReason, Sequence

__all__ = [
    "Admission",
    "DraftTokens",
    "FinishReason",
    "Restore",
    "ScheduledChunk",
    "Scheduler",
    "Scoring",
    "Sequence",
    "StepPlan",
]
