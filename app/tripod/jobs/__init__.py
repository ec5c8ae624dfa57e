"""The work behind the commands, as functions that take plain values and return their results to a Python caller."""
