"""Child processes, the channel over which Tripod's processes talk, and the memory that they share."""
