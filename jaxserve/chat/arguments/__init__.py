"""The notations of a call's arguments. Each has a grammar, and a reader that streams JSON."""
