"""The decoder, and reading one from a Hugging Face checkpoint."""
