"""What layers keep between steps, and which blocks of the pool hold it. It never sees JAX."""
