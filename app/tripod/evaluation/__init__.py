"""Judges a model and its recipe on labelled images."""
