"""Decides what each step computes. Plain Python: it never sees an array."""

from jaxserve.scheduler.drafts import Offers
from jaxserve.scheduler.plan import Admission, Grant, Restore, Scoring, StepPlan
from jaxserve.scheduler.request import FinishReason, Request
from jaxserve.scheduler.scheduler import Scheduler

__all__ = [
    "Admission",
    "FinishReason",
    "Grant",
    "Offers",
    "Request",
    "Restore",
    "Scheduler",
    "Scoring",
    "StepPlan",
]
