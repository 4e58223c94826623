"""The ways that models write thoughts and tool calls: one file each, under vLLM's names."""

from jaxserve.chat.formats.base import ReasoningFormat, ToolFormat
from jaxserve.chat.formats.hermes import Hermes
from jaxserve.chat.formats.llama3_json import Llama3Json
from jaxserve.chat.formats.think_tags import ThinkTags

TOOL_FORMATS: dict[str, ToolFormat] = {"hermes": Hermes(), "llama3_json": Llama3Json()}
REASONING_FORMATS: dict[str, ReasoningFormat] = {"deepseek_r1": ThinkTags(), "qwen3": ThinkTags()}
