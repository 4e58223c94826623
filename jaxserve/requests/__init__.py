"""What users ask of an engine, and what they get back. Plain data, checked when it is made."""
