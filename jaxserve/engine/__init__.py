"""The engine's core, the client that reaches it, and `LLM` and `AsyncLLM` over that client."""
