"""Addresses, ports and times as values; list files; named sets."""
