"""A request's way through a front: admit, decode, route, retry."""
