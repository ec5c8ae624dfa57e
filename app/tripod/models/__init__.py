"""Turns a path or a hub id that the operator names into a model that adapters can load."""
