"""Between text and token ids: prompts, chat templates, streamed text and stop strings."""
