"""The step loop, and `LLM` and `AsyncLLM` over it."""
