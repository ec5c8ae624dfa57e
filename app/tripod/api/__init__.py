"""HTTP: one module for each protocol, and what they share."""
