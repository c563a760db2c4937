"""Filters that are running: finding, reading and changing them. The kernel holds all of it."""
