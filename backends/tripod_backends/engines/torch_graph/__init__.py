"""Runs a lowered ONNX graph on torch."""
