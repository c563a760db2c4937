"""The hooks that put filters on units."""
