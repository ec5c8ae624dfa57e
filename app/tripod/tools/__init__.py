"""The work behind the commands that measure, examine and convert. `cli/` only reads their flags and prints."""
