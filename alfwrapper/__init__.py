"""The firewall that belongs to the application.

The public surface is the command line, the unit keys, the JSON and metrics of
`status`, and filters/alfwrapper.h. Every Python module here is internal.
"""

__version__ = "0.1.0"
