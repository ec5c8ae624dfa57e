"""What runs inside a device's worker process, and the client that the supervisor calls it with."""
