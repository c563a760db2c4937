"""Puts rules on Docker's and Podman's containers. docs/architecture.md has the order of a container's start."""
