"""The routes of each protocol, and the shapes of their bodies. `tripod.server` puts them on a port."""
