"""Signed tokens and the knock client. Standard library only, and nothing that needs Linux."""
