"""System calls. Knows nothing of rules."""
