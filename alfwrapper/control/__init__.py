"""Everything that changes a filter. All of it goes through apply.py."""
