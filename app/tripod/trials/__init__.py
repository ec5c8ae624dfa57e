"""Tries hosts, devices and models outside a server."""
