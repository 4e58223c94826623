"""Drafters, and the choice of how much to draft. The manual is docs/speculation.md."""
