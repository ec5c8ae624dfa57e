"""Makes a classifier from a backbone, and either words or a few examples."""
