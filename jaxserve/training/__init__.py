"""Distils an EAGLE-3 head from a model's own replies. The manual is docs/speculation.md."""
