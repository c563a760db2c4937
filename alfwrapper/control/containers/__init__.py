"""Puts rules on Docker's and Podman's containers."""
