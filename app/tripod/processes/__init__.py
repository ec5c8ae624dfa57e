"""Child processes, and the ways in which Tripod's processes talk and share memory."""
