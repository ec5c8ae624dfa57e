"""What a release offered keeps working. `released.txt` only ever grows."""

import re
from pathlib import Path

from tests.support import surface
from tripod_backends import Adapter, Session

RELEASED = set(Path(__file__).with_name("released.txt").read_text().splitlines())


def test_every_released_name_is_still_there():
    assert len(RELEASED) > 500
    assert sorted(RELEASED - surface.names()) == []


def test_no_released_call_needs_a_new_argument():
    added = [re.fullmatch(r"(.*)\(\w+\)", name) for name in surface.names() - RELEASED]
    assert [found[0] for found in added if found and found[1] in RELEASED] == []


def test_an_adapter_of_version_1_has_nothing_new_to_write():
    """The manual's example is one, and another test serves with it."""
    assert Adapter.__abstractmethods__ == {"devices", "open", "load", "memory", "close"}
    assert Session.__abstractmethods__ == {"run", "close"}
