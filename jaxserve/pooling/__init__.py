"""Models that turn an input into one vector: embedders, classifiers and rerankers."""
