"""One file a family, the registry, and what a model's own JSON files say."""
