"""The template and the reply formats that a server's chats use."""

import logging

from jaxserve.chat.conversation import ChatSettings
from jaxserve.chat.formats import REASONING_FORMATS, TOOL_FORMATS, find_format
from jaxserve.engine.chat_images import image_rules
from jaxserve.engine.client import EngineClient
from jaxserve.server.options import ServerOptions

logger = logging.getLogger(__name__)


def chat_settings(options: ServerOptions, client: EngineClient) -> ChatSettings:
    tokenizer = client.inputs.tokenizer
    template = options.chat_template or (tokenizer.template_source if tokenizer else "")
    tools, reasoning = format_names(options, template)
    if template:
        logger.info(
            "Replies are read with --tool-call-parser %s --reasoning-parser %s", tools, reasoning
        )
    return ChatSettings(
        template=options.chat_template,
        variables=options.template_variables,
        tool_format=TOOL_FORMATS.get(tools),
        reasoning_format=REASONING_FORMATS.get(reasoning),
        image_rules=image_rules(client.inputs),
    )


def format_names(options: ServerOptions, template: str) -> tuple[str, str]:
    """For calls and for thoughts: what a flag says, or else what the template shows."""
    tools = options.tool_call_parser or find_format(TOOL_FORMATS, template) or "none"
    reasoning = options.reasoning_parser or find_format(REASONING_FORMATS, template) or "none"
    # Harmony's calls can't be read apart from its other messages.
    if options.tool_call_parser == "openai":
        reasoning = "openai_gptoss"
    elif tools == "openai" and reasoning != "openai_gptoss":
        tools = "none"
    return tools, reasoning
