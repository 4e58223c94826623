"""Finds the drafter that a `speculative_config` asks for."""

from collections.abc import Callable

from jaxserve.models.files import SMALL_FILES, locate, read_json
from jaxserve.speculation.draft_model import open_draft_model
from jaxserve.speculation.drafter import DrafterFactory, Target
from jaxserve.speculation.heads.dflash import open_dflash
from jaxserve.speculation.heads.eagle3 import open_eagle3
from jaxserve.speculation.heads.mtp import open_mtp, states_a_head
from jaxserve.speculation.ngram import open_ngram

_OPENERS: dict[str, Callable[[Target], DrafterFactory]] = {
    "ngram": open_ngram,
    "draft_model": open_draft_model,
    "eagle3": open_eagle3,
    "mtp": open_mtp,
    "dflash": open_dflash,
}


def open_drafter(target: Target) -> DrafterFactory:
    method = target.speculation.method or _method_of(target)
    return _OPENERS[method](target)


def _method_of(target: Target) -> str:
    model = str(target.speculation.model)
    config = read_json(
        locate(model, SMALL_FILES, download_dir=target.config.download_dir) / "config.json"
    )
    kind = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    if states_a_head(config):
        return "mtp"
    if "dflash" in kind or "dflash_config" in config:
        return "dflash"
    return "eagle3" if "eagle3" in kind or "draft_vocab_size" in config else "draft_model"
