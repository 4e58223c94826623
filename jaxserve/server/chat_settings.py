"""The template and the reply formats that a server's chats use."""

from jaxserve.chat.conversation import ChatSettings
from jaxserve.chat.formats import REASONING_FORMATS, TOOL_FORMATS
from jaxserve.engine.client import EngineClient
from jaxserve.server.options import ServerOptions


def chat_settings(options: ServerOptions, client: EngineClient) -> ChatSettings:
    return ChatSettings(
        template=options.chat_template,
        variables=options.template_variables,
        tool_format=TOOL_FORMATS.get(options.tool_call_parser or ""),
        reasoning_format=REASONING_FORMATS.get(options.reasoning_parser or ""),
    )
