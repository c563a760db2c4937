"""The files that the .deb and `install` put on a machine."""
