"""Where Reject= cannot work."""

from __future__ import annotations

from ..errors import Error
from .model import Policy


def check(policy: Policy) -> None:
    for part in filter(policy.rejects, policy.parts):
        reject = part.quoted.get("Reject") or policy.quoted["Reject"]
        if part.filter:
            raise Error(f"{reject}: what your own filter drops may be a knock, so it is never refused; remove Reject=")
        if part.knocks:
            fix = "remove Reject=" if part.reject else f"write Reject=no in the section for port {part.ports}"
            raise Error(f"{reject}: a client whose knock is lost would give up instead of knocking again; {fix}")
