"""Reading and changing the state of a filter, which the kernel holds."""
