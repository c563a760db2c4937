"""Arguments that several verbs share."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from ..addresses import values
from ..rules.model import Place, Policy
from ..rules.table import RULES, SECTIONS
from ..systemd.origin import PORTS, RULES_FILE, Origin, working_folder

if TYPE_CHECKING:
    from ..control.apply import Caution

T = TypeVar("T")


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Keeps the parser's own message, which argparse would replace."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text or repr(text)}: {error}") from None

    return convert


def filled(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the value is empty")
    return text


class _Collect(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        namespace.flags = [*namespace.flags, (self.const, "yes" if self.nargs == 0 else value)]


def add_rule(group: argparse._ActionsContainer, key: str, shown: bool = True) -> None:
    rule = RULES[key]
    shape: dict[str, Any] = {"metavar": rule.value} if rule.value else {"nargs": 0}
    text = rule.help if shown else argparse.SUPPRESS
    group.add_argument(rule.flag, action=_Collect, dest="flags", const=key, default=[], help=text, **shape)


def add_rules(parser: argparse.ArgumentParser, places: Place = Place.SOCKET | Place.CGROUP) -> None:
    """Rules that do not apply are still parsed, so that they are refused with their reason."""
    group = parser.add_argument_group("RULES")
    for rule in RULES.values():
        add_rule(group, rule.key, bool(rule.places & places))
    text = "read rules from a file of KEY=VALUE lines, or from a unit's file"
    group.add_argument(
        RULES_FILE, action=_Collect, dest="flags", const=RULES_FILE, type=filled, metavar="FILE", help=text
    )


def add_ports(parser: argparse.ArgumentParser, text: str = SECTIONS.help) -> None:
    parser.add_argument(
        PORTS, action=_Collect, dest="flags", const=PORTS, default=[], type=filled, metavar="PORTS", help=text
    )


def origin(options: argparse.Namespace, xdp: bool = False) -> Origin:
    if unit := getattr(options, "unit", None):
        from ..systemd import search

        unit = search.unit_meant(unit)
    return Origin(options.flags, working_folder(), unit or "", xdp=xdp)


def read(source: Origin) -> Policy:
    from ..enforce.stored import last_good  # `knock` uses this module too, and must load on any system.

    return last_good.read(source, "")


def add_filter_name(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a filter's name or unit, as `status` shows it")


def add_new_name(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--name", type=typed(values.name), metavar="NAME", help=f"the filter's name (default: {default} name)"
    )


def add_force(parser: argparse.ArgumentParser, also: str = "") -> None:
    parser.add_argument("--force", action="store_true", help=f"go on even if it {also}locks out this SSH connection")


def caution(options: argparse.Namespace) -> Caution:
    from ..control.apply import Caution

    return Caution.FORCED if options.force else Caution.TYPED
