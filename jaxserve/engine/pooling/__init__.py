"""The engine of a pooling model. Its loop, messages and clients are those of any other."""
