"""Listeners, other processes, and starting the program."""
