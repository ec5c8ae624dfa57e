"""Decides which model is on which device. `devices` keeps the workers alive, and `models` loads and evicts."""
