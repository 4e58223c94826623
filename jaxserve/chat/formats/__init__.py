"""The ways that models write thoughts and tool calls: one file each, under vLLM's names."""

from collections.abc import Mapping

from jaxserve.chat.formats.base import ReasoningFormat, ReplyFormat, ToolFormat
from jaxserve.chat.formats.gemma4 import GEMMA4_THOUGHT, Gemma4
from jaxserve.chat.formats.glm45 import Glm45
from jaxserve.chat.formats.harmony import HarmonyCalls, HarmonyThoughts
from jaxserve.chat.formats.hermes import Hermes
from jaxserve.chat.formats.lfm2 import Lfm2
from jaxserve.chat.formats.llama3_json import Llama3Json
from jaxserve.chat.formats.minimax_m2 import MinimaxM2, ThinkInContent
from jaxserve.chat.formats.mistral import Mistral
from jaxserve.chat.formats.pythonic import Pythonic
from jaxserve.chat.formats.qwen3_coder import Qwen3Coder
from jaxserve.chat.formats.think_tags import ThinkTags

# `find_format` takes the first that fits, so a format comes before those whose tags it shares.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "openai": HarmonyCalls(),
    "gemma4": Gemma4(),
    "minimax_m2": MinimaxM2(),
    "mistral": Mistral(),
    "lfm2": Lfm2(),
    **dict.fromkeys(("glm45", "glm47"), Glm45()),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), Qwen3Coder()),
    "hermes": Hermes(),
    "pythonic": Pythonic(),
    **dict.fromkeys(("llama3_json", "llama4_json"), Llama3Json()),
}
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "openai_gptoss": HarmonyThoughts(),
    "gemma4": GEMMA4_THOUGHT,
    "mistral": ThinkTags("[THINK]", "[/THINK]"),
    **dict.fromkeys(
        ("qwen3", "deepseek_r1", "glm45", "glm47", "minimax_m2", "nemotron_v3"), ThinkTags()
    ),
    "minimax_m2_append_think": ThinkInContent(),
}


def find_format(formats: Mapping[str, ReplyFormat], template: str) -> str | None:
    """The name of the one that a model with this chat template writes."""
    return next((name for name, each in formats.items() if each.is_known_to(template)), None)
