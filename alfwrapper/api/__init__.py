"""The Python interface."""

from .attaching import attach
from .firewall import Firewall

__all__ = ["Firewall", "attach"]
