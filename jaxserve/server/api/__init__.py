"""The routes: one file a wire format, and what OpenAI's two have in common."""
