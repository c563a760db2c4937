"""From a policy to programs and maps in the kernel."""
