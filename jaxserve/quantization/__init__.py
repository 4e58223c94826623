"""How quantised checkpoints store their matrices: one file for each `quant_method`."""

import re
from collections.abc import Callable
from typing import Any

from jaxserve.errors import StartupError
from jaxserve.quantization import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from jaxserve.quantization.scheme import Encoding, Options, Scheme, choice

METHODS: dict[str, Callable[[Options], Scheme]] = {
    "awq": awq.read_scheme,
    "compressed-tensors": compressed_tensors.read_scheme,
    "fp8": fp8.read_scheme,
    "gptq": gptq.read_scheme,
    "modelopt": modelopt.read_scheme,
    "mxfp4": mxfp4.read_scheme,
}

__all__ = ["Encoding", "Scheme", "read_scheme"]


def read_scheme(options: Any) -> Scheme | None:
    """From a `quantization_config`. Whatever would be read wrongly is refused by name."""
    if options is None:
        return None
    try:
        return METHODS[choice(options, "quant_method", *METHODS)](options)
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise StartupError(f"config.json: quantization_config is malformed: {error!r}") from error
