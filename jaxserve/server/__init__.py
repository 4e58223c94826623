"""The OpenAI-compatible HTTP server. See docs/server.md."""
