"""Decides what each step computes. Plain Python: it never sees an array."""

from jaxserve.requests.sequence import FinishReason, Sequence
from jaxserve.scheduler.drafts import DraftTokens
from jaxserve.scheduler.plan import Admission, ScheduledChunk, Scoring, StepPlan
from jaxserve.scheduler.scheduler import Scheduler

__all__ = [
    "Admission",
    "DraftTokens",
    "FinishReason",
    "ScheduledChunk",
    "Scheduler",
    "Scoring",
    "Sequence",
    "StepPlan",
]
