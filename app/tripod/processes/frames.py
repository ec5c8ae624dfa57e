"""The wire format: a length, then a pickle. Both ends are this same installation."""

import pickle
import struct

HEADER = struct.Struct("<Q")


def pack(message: object) -> list[bytes]:
    payload = pickle.dumps(message, protocol=5)
    return [HEADER.pack(len(payload)), payload]


class Bug(Exception):
    """An exception that the child did not expect, as text: its class may be from a library the parent must not load."""
