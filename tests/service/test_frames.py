import io
import socket
from itertools import pairwise

import numpy as np
import pytest

from tripod.processes.blocking import BlockingChannel
from tripod.processes.frames import Bulk, Unpacker, pack, read


@pytest.mark.parametrize("seed", range(10))
def test_messages_survive_arriving_in_any_pieces(seed):
    rng = np.random.default_rng(seed)
    sent = [[rng.bytes(size) for size in rng.choice([0, 1, 300], rng.integers(4))] for _ in range(6)]
    wire = b"".join(part for message in sent for part in pack([*map(Bulk, message)]))
    cuts = [0, *sorted(rng.integers(len(wire), size=3**seed % 500)), len(wire)]
    unpacker, file = Unpacker(), io.BytesIO(wire)
    assert [found for start, end in pairwise(cuts) for found in unpacker.feed(wire[start:end])] == sent
    assert [read(file) for _ in sent] == sent
    with pytest.raises(EOFError):
        read(io.BytesIO(b"".join(pack(Bulk(b"cut short")))[:-1]))


def test_bulk_is_not_copied_but_arrays_arrive_as_their_own():
    data = bytes(1000)
    parts = pack((Bulk(data), Bulk(memoryview(data)[10:]), np.arange(5.0)))
    assert [len(part) for part in parts[2:]] == [1000, 990]
    ((*_, array),) = Unpacker().feed(b"".join(parts))
    assert array.flags.writeable and array.flags.aligned


@pytest.mark.parametrize("most", [None, 0, 20, 500, 10**6], ids=lambda most: f"sendmsg takes {most}")
def test_a_write_that_is_cut_short_is_finished(most):
    class Narrow(socket.socket):
        def sendmsg(self, parts, *_):
            if most is None:
                raise AttributeError("sendmsg")
            return self.send(b"".join(parts)[:most])

    near, far = socket.socketpair()
    messages = [bytes(range(256)) * count for count in (4, 1)]
    with Narrow(fileno=far.detach()) as narrow, near, near.makefile("rb") as incoming:
        channel = BlockingChannel(narrow, may_wait=True)
        for message in messages:
            channel.send(Bulk(message))
        assert [read(incoming) for _ in messages] == messages
