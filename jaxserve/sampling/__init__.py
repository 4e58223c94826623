"""What happens to logits, one file a stage. docs/sampling.md gives the order and the reasons."""
