"""What is stored about filters outside the kernel."""
