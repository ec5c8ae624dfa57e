"""Engines run a model on whatever device they are handed; adapters choose the device."""
