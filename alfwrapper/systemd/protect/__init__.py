"""Holds a name that the units of earlier trials have."""
