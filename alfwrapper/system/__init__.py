"""The machine around a filter: systemd, SSH sessions, installed files."""
