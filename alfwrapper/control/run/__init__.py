"""`run`: starts a program behind its filter."""
