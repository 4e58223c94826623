"""jaxserve tune"""

import math
import shlex
from pathlib import Path
from typing import Annotated

from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError
from jaxserve.tuning.slo import Slo
from jaxserve.utils.flags import Flag


def tune(
    config: EngineConfig,
    trace: Annotated[Path, Flag("JSON Lines or CSV.", "FILE")],
    slo: Annotated[list[str], Flag("Such as ttft:p95:500 tpot:p99:50.", "NAME:pN:MS")],
    minutes: Annotated[float, Flag("The time budget.", "X")] = 10,
    output: Annotated[Path, Flag("A new folder, or a run's to resume.", "DIR")] = Path("tuned"),
) -> None:
    """Find settings that meet latency targets on a trace, by running real servers."""
    slos = [
        Slo.parse(target) for given in slo for target in given.replace(",", " ").split() or [""]
    ]
    if not 0 < minutes < math.inf:
        raise StartupError("--minutes must be above 0")
    from jaxserve.tuning.tune import tune  # matplotlib is slow to import.

    print(tune(config, trace, slos, minutes, output).verdict)
    print("The reasons are in", output / "report.html")
    print("jaxserve serve --config", shlex.quote(str(output / "serve.yaml")))
