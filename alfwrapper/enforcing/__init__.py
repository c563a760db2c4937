"""From a loaded filter to a socket or an interface, and on to the program."""
