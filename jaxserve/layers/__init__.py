"""The parts that families are built from. They know neither how KV is kept nor how products run.

Shapes: T tokens of a flat batch, H the model's width, D a head's size.
"""
