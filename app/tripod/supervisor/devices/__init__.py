"""A device's life: its worker, its loads and its recovery. `decisions.decide` is the place to start."""
