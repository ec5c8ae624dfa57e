"""The server behind `tripod serve`: its sockets, HTTP connections, front processes and messages to systemd."""
