"""`jaxserve plan` and `jaxserve tune`: from a trace to settings."""
