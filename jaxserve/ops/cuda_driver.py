"""What NVIDIA's driver says of a card's memory. JAX knows only its own share."""

import ctypes
from typing import NamedTuple


class CardMemory(NamedTuple):
    total: int
    free: int
    """What no process has taken, this one included."""


def card_memory(ordinal: int) -> CardMemory | None:
    """Of the card with that index among the visible ones. None if the driver can't say."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    # Each call returns 0 for success.
    card, context = ctypes.c_int(), ctypes.c_void_p()
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(card), ordinal):
        return None
    if driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), card):  # The one that JAX uses.
        return None
    try:
        if driver.cuCtxPushCurrent_v2(context):
            return None
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        failed = driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
        return None if failed else CardMemory(total.value, free.value)
    finally:
        driver.cuDevicePrimaryCtxRelease_v2(card)
