"""Unit files, the checks of units, and systemctl."""
