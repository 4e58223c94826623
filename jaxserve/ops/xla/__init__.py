"""Every op in plain XLA: the reference for the kernels, and the backend for any device."""

from jaxserve.ops.xla.attention import XlaAttention
from jaxserve.ops.xla.choice import XlaChoice
from jaxserve.ops.xla.dense import XlaDense
from jaxserve.ops.xla.recurrence import XlaRecurrence

__all__ = ["XlaAttention", "XlaChoice", "XlaDense", "XlaRecurrence"]
