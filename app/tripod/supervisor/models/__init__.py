"""A model's life, from its files into the devices' memory and out again. `decisions.decide` is the place to start."""
