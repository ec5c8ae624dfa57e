"""The Python clients of a running server. Nothing here imports a runtime or the server."""
