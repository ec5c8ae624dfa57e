"""The supervisor: which model is on which device, and keeping it so."""
