"""Filters at work: the places where they are attached, their state, and their keeper."""
