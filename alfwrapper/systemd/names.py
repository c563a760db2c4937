"""The names of units."""

from __future__ import annotations

import re

from ..errors import Error


def full(text: str) -> str:
    """A bare name is the socket unit's here, as %N in its hook is. search.unit_meant() is for what people type."""
    name = text if text.endswith((".socket", ".service")) else f"{text}.socket"
    if not re.fullmatch(r"[A-Za-z0-9:_.\\][A-Za-z0-9:_.@\\-]{0,254}", name):
        raise Error(f"{text}: not a unit's name; give one like web.service")
    return name


def template(name: str) -> str:
    """The name of an instance's template. Any other name stays as it is."""
    return re.sub(r"@.*(\.\w+)$", r"@\1", name)


def is_for_one_connection(name: str) -> bool:
    """With Accept=yes, each connection has an instance of its own, named after its addresses."""
    return "@" in name and bool(re.search(r"@\d+-.*:\d+-.*:\d+\.service$", name))
