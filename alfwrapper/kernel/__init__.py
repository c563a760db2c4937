"""System calls and processes. It knows nothing of rules."""
