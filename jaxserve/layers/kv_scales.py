"""A checkpoint's scales for keys and values that are kept in FP8."""

from collections.abc import Sequence

from jax import Array

from jaxserve.layers.linear import Vectors
from jaxserve.layers.parameter import Parameter

KV_SCALES = "kv_scales"


class KvScales(Vectors):
    """Powers of two, so they change nothing but the range that the KV pool can hold."""

    def __init__(self) -> None:
        super().__init__(Parameter(KV_SCALES, KV_SCALES, (2,), is_float32=True, is_buffer=True))

    def before(self, queries: Array, new: Sequence[Array]) -> tuple[Array, list[Array]]:
        """The queries gain what the keys lose."""
        scales = self.only.astype(queries.dtype)
        return queries * scales[0], [own / scales[nth] for nth, own in enumerate(new)]

    def after(self, attended: Array) -> Array:
        return attended * self.only[1].astype(attended.dtype)
