"""A real server in a process of its own, so that its crash is only a result."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from jaxserve.bench.exchange import Target
from jaxserve.tuning.settings import Settings, as_yaml

_READY = re.compile(
    r"KV pool: (?P<pool>[\d,]+) tokens.* (?P<budget>[\d,]+) tokens a step.*"
    r"Serving .* on (?P<url>\S+)\n",
    re.DOTALL,
)
# Its standard input closes when this process ends, in whatever way.
_SERVE = """
import os, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
from jaxserve.cli import main
main()
"""


class TrialError(RuntimeError):
    pass


class TrialServer(NamedTuple):
    target: Target
    pool_tokens: int
    token_budget: int


@contextmanager
def trial_server(
    model: str, settings: Settings, stem: Path, deadline: float
) -> Iterator[TrialServer]:
    """It leaves its config and its log at `stem`."""
    config, log = stem.with_suffix(".yaml"), stem.with_suffix(".log")
    config.write_text(as_yaml(model, settings))
    command = [sys.executable, "-c", _SERVE, "serve", "--config", str(config), "--port", "0"]
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
    with log.open("w") as output:
        # In its own session, so that Ctrl-C reaches only us, and isn't taken for its crash.
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        while not (ready := _READY.search(log.read_text(errors="replace"))):
            if process.poll() is not None or time.monotonic() > deadline:
                raise TrialError("it did not start in the time that was left")
            time.sleep(0.1)
        greedy = {"temperature": 0}
        target = Target(
            base_url=ready["url"],
            endpoint="/v1/completions",
            is_chat=False,
            model=model,
            body=greedy,
        )
        yield TrialServer(
            target, *(int(ready[name].replace(",", "")) for name in ("pool", "budget"))
        )
    except TrialError as error:
        time.sleep(0.2)  # A connection breaks a moment before its process is gone.
        if (status := process.poll()) is None:
            raise
        if status == -9:
            raise TrialError("the server was killed, as when memory runs out") from error
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise TrialError(f"the server exited with status {status}: {last_line[:300]}") from error
    finally:
        process.kill()
        process.communicate()
