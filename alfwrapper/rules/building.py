"""From settings to a policy, with the checks that involve more than one rule."""

from __future__ import annotations

from collections.abc import Sequence

from ..addresses import prefixes, values
from ..addresses.ports import Ports
from ..errors import Error
from . import inheritance, ranges, unsaid
from .files import FileReader
from .model import DENY, MAX_SECTIONS, Place, Policy, Setting
from .table import RULES, SECTIONS, quote


def _apply(policy: Policy, setting: Setting) -> str:
    """Returns the rule's line for the summary."""
    rule = RULES[setting.key]
    try:
        if policy.xdp and not rule.places & Place.XDP:
            raise ValueError("XDP is a plain block list; put this rule on a socket or a service")
        if not policy.xdp and rule.places == Place.XDP:
            raise ValueError("only XDP has this")
        if rule.places == Place.MACHINE and (policy.ports or not policy.machine):
            raise ValueError("this is for `protect --machine`, in the section without ports")
        if policy.machine and (rule.is_outgoing or rule.places == Place.SOCKET):
            raise ValueError("the machine takes only the stock rules for what comes in; put this one on a service")
        if rule.is_outgoing and policy.ports:
            raise ValueError("outgoing rules hold for the whole service; move this to the section without ports")
        if not setting.value.strip():
            raise ValueError(f"the value is empty; give {rule.value}")
        note = rule.apply(policy, setting)
    except ValueError as error:
        raise Error(f"{quote(setting, reveal=rule.key == 'Set')}: {error}") from None
    if rule.value or setting.value.lower() not in values.NO:
        policy.rules[rule.key] = rule
        policy.quoted.setdefault(rule.key, quote(setting))
    else:  # A switch that is off needs nothing.
        policy.rules.pop(rule.key, None)
        policy.quoted.pop(rule.key, None)
    line = f"{rule.key}={'(hidden)' if rule.secret else setting.value}" + (f" ({note})" if note else "")
    return f"[{policy.ports}] {line}" if policy.ports else line


def _section(policy: Policy, setting: Setting) -> Policy:
    """The part of a policy that a setting belongs to, which is made if it is new."""
    if not setting.ports:
        return policy
    ports = Ports.parse(setting.ports)
    place = f"{setting.place}: the section for port {ports}" if setting.place else f"{SECTIONS.flag} {ports}"
    for section in policy.sections:
        if section.ports == ports:
            return section
        if section.ports and section.ports.overlaps(ports):
            raise Error(f"{place}: it overlaps the section for {section.ports}; give each port to one section")
    if policy.xdp:
        raise Error(f"{place}: XDP has no rules by port but DenyPort=; put these on a socket or a service")
    if len(policy.sections) == MAX_SECTIONS - 1:
        raise Error(f"{place}: at most {MAX_SECTIONS - 1} sections can name ports; let ports share a section")
    policy.rules[SECTIONS.key] = SECTIONS
    policy.quoted.setdefault(SECTIONS.key, place)
    return policy.add_section(ports)


def _check(part: Policy) -> None:
    for key, rule in part.rules.items():
        if rule.requires and part.rules.keys().isdisjoint(rule.requires):
            wanted = " or ".join(f"{other}= ({RULES[other].flag})" for other in rule.requires)
            raise Error(f"{part.quoted[key]}: this does nothing without {wanted}")
    if part.knocks and part.denies_any:
        knock = next(key for key, rule in part.rules.items() if rule.is_knock)
        raise Error(f"{part.quoted[knock]}: a denied address cannot knock, and all are denied; remove Deny=any")


def _check_sections(policy: Policy) -> None:
    policy.refuse(lambda rule: rule.key == "Filter", "your own filter cannot be combined with sections for ports")
    for second in [part for part in policy.parts if part.sequence][1:]:
        raise Error(f"{second.quoted['Knock']}: Knock= can stand in one section only; list all its ports there")
    for part in policy.parts:
        if part.dry_run and not (part.filters_incoming or part.outgoing):
            raise Error(f"{part.quoted['DryRun']}: this holds for its own section only; put it beside the rules")


def _check_reject(policy: Policy) -> None:
    for part in filter(policy.rejects, policy.parts):
        reject = part.quoted.get("Reject") or policy.quoted["Reject"]
        if part.filter:
            raise Error(f"{reject}: what your own filter drops may be a knock, so it is never refused; remove Reject=")
        if part.knocks:
            fix = "remove Reject=" if part.reject else f"write Reject=no in the section for port {part.ports}"
            raise Error(f"{reject}: a client whose knock is lost would give up instead of knocking again; {fix}")


def build(
    settings: Sequence[Setting],
    xdp: bool,
    no_rules: str,
    files: FileReader | None = None,
    slots: set[int] | None = None,
    were_in_force: bool = False,
    machine: bool = False,
) -> Policy:
    """`no_rules` is the message for settings that would filter nothing. `slots` are the ports that they are for.

    Rules that `were_in_force` need not say again that they let everyone in.
    """
    policy = Policy(xdp, files or FileReader(), machine)
    policy.settings, policy.slots = [setting for setting in settings if not setting.is_gap], slots
    for setting in policy.settings:
        part = _section(policy, setting)
        before = len(part.addresses), len(part.outgoing)
        policy.summary.append(_apply(part, setting))
        added = (*part.addresses[before[0] :], *part.outgoing[before[1] :])
        policy.entries += sum(entry.size for entry in added)
        if policy.entries > prefixes.MAX_ENTRIES:
            raise Error(f"{quote(setting)}: a filter holds {prefixes.MAX_ENTRIES} entries; use shorter lists")
    for part in policy.parts:
        _check(part)
        part.dry_run |= machine and policy.dry_run
    if policy.sections:
        _check_sections(policy)
    _check_reject(policy)
    ranges.port_groups(policy.outgoing)
    if not (policy.outgoing or any(part.filters_incoming for part in policy.parts)):
        raise Error(no_rules)
    for cause in () if were_in_force else unsaid.openings(policy, [each for each in settings if each.is_gap]):
        raise Error(cause)
    inheritance.pass_on_denials(policy)
    if xdp and not policy.denied_ports and not any(entry.listing == DENY for entry in policy.addresses):
        policy.warnings.append("nothing is denied yet: in XDP, Allow= only makes exceptions")
    return policy
