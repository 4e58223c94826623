"""Images: a preprocessor and a tower for each family. Preprocessors never import JAX."""
