"""Triton's gRPC client, in a process that may also hold KServe's."""

from unittest import mock

from google.protobuf import descriptor_pool


def grpc_client():
    """Both put the same names into protobuf's default pool, so this one is given its own."""
    with mock.patch.object(descriptor_pool, "Default", return_value=descriptor_pool.DescriptorPool()):
        import tritonclient.grpc

    return tritonclient.grpc
