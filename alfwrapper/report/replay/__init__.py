"""Plays a packet capture through a real filter, in a private network namespace."""
