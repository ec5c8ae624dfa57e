"""Speed and memory, as ratios from interleaved runs. Run each module with `python -m`, on an otherwise idle machine."""
