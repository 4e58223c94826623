"""The start-up check: each GPU kernel against its reference, on the card that is to run it."""
