"""A test asks for a fault by making a file of its name."""

import os
from pathlib import Path


def lasting(name):
    return "FAULTS" in os.environ and Path(os.environ["FAULTS"], name).exists()


def once(name):
    if found := lasting(name):
        Path(os.environ["FAULTS"], name).unlink()
    return found
