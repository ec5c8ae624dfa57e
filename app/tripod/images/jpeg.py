"""What a JPEG's markers say that Pillow does not."""

_START_OF_SCAN = 0xDA
# Bytes after 0xFF that start no segment with a length: stuffing, TEM, the restarts, the image's start and end, and fill.
_BARE = frozenset({0x00, 0x01, *range(0xD0, 0xDA), 0xFF})


def components_in_first_scan(data: bytes) -> int | None:
    """None if the header ends first. Like libjpeg, it passes over stray bytes between segments."""
    at = 2
    while 0 <= (at := data.find(b"\xff", at)) < len(data) - 4:
        marker = data[at + 1]
        if marker == _START_OF_SCAN:
            return data[at + 4]
        at += 1 if marker in _BARE else 2 + int.from_bytes(data[at + 2 : at + 4])
    return None
