"""Work on ONNX graphs that needs no device: inspection, repair, fusion, lowering and memory planning."""
