"""From what a user sends as an image to plain RGB pixels."""
