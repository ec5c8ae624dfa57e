"""The protobuf messages that Tripod reads and writes. `make protos` compiles the .proto files here."""

from functools import cache
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


@cache
def _pool() -> Any:
    """A pool of its own, since Triton's and KServe's clients put the same names in the default one."""
    pool = descriptor_pool.DescriptorPool()
    compiled = (files(__name__) / "descriptors.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.Add(file)
    return pool


@cache
def message(name: str) -> Any:
    """The class of the message with that full name."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))
