"""From a policy to a program in the kernel."""
