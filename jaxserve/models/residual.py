"""The residual stream between sublayers."""

from typing import NamedTuple

from jax import Array


class Residual(NamedTuple):
    """A sublayer's output may wait beside the stream, for the next norm to add in its own pass."""

    stream: Array  # float32[T, hidden]
    update: Array | None = None

    def total(self) -> Array:
        if self.update is None:
            return self.stream
        return self.stream + self.update.astype(self.stream.dtype)
