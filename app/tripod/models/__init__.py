"""From what the operator names to a model that adapters can load."""
