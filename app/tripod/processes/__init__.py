"""Child processes that hold one object and answer calls to it over their standard streams."""
