"""Turns a float model into an int8 one."""
