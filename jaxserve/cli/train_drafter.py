"""jaxserve train-drafter"""

import json
import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError
from jaxserve.utils.flags import Flag, count


def train_drafter(
    config: EngineConfig,
    prompts: Annotated[Path, Flag("Text with a prompt on each line, or JSON Lines.")],
    output: Annotated[Path, Flag("A new folder for the drafter.")],
    minutes: Annotated[float, Flag("For writing replies and training.")] = 25,
    epochs: Annotated[float, Flag("Training ends sooner after this many.")] = 8,
    max_tokens: Annotated[int, count("The longest reply.", least=4)] = 160,
    draft_vocab_size: Annotated[int, count("The commonest tokens are drafted.")] = 4096,
) -> None:
    """Distil an EAGLE-3 drafter from a model's own replies."""
    if not find_spec("optax"):
        raise StartupError("train-drafter needs optax, which the `train` extra installs")
    if not (minutes > 0 and epochs > 0):
        raise StartupError("--minutes and --epochs must be above 0")
    from jaxserve.training.train_drafter import Training, train_drafter

    training = Training(
        prompts=prompts,
        output=output,
        minutes=minutes,
        epochs=epochs,
        max_tokens=max_tokens,
        draft_vocab_size=draft_vocab_size,
    )
    rates = train_drafter(config, training)
    setting = json.dumps({"method": "eagle3", "model": str(output), "num_speculative_tokens": 3})
    print("Acceptance on held-out prompts, first draft onward:", *(f"{rate:.3f}" for rate in rates))
    print("Serve it with --speculative-config", shlex.quote(setting))
