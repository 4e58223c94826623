"""The log of a process that jaxserve owns. As a library it sets nothing up."""

import logging
import os


def set_up_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    # Not on the root: JAX and the Hub's client have handlers already, and would print twice.
    for name, level in (("jaxserve", logging.INFO), ("uvicorn", logging.WARNING)):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(level)
        logging.getLogger(name).propagate = False  # Ray Serve gives the root a handler.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # That PyTorch is absent.
