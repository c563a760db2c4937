"""What Docker and Podman say of their containers, and the rules that follow from it."""
