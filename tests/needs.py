"""For tests that need much time, or something that a machine may lack."""

import os

import pytest


def give_up(reason):
    """Skips the test. CI must run every test, so there it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def slow(*values):
    """A case of a parametrised test that runs only with `--all`."""
    return pytest.param(*values, marks=pytest.mark.slow)
