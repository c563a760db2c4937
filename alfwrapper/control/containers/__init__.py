"""Puts rules on Docker's and Podman's containers. docs/internals.md has the order of a container's start."""
