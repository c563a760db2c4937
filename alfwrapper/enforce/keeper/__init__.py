"""The unprivileged process that does what a filter cannot do alone."""
