"""Which rule decides for an address, in rules that were read from files or in a running filter."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from ..addresses.ports import Ports
from ..addresses.prefixes import Prefix
from ..errors import Error
from ..kernel import links
from ..rules import verdict
from ..rules.model import Policy
from ..rules.verdict import Verdict

if TYPE_CHECKING:
    from ..enforce.metadata import Metadata
    from ..enforce.targets.base import RunningFilter


class Question(NamedTuple):
    address: Prefix
    slot: int | None
    via: str
    is_outgoing: bool


def _require_port(question: Question, sections: Sequence[Ports | None]) -> None:
    if question.slot is None and (named := [str(ports) for ports in sections if ports]):
        raise Error(f"these rules differ by port (there are sections for {', '.join(named)}); add --port PORT")


def _in_section(result: Verdict, ports: Ports | None, has_rules: bool) -> Verdict:
    if not has_rules and result.passes:  # A live deny holds there too.
        where = f"the section for {ports} has" if ports else "this port has"
        return Verdict(True, f"{where} no incoming rules")
    return result._replace(why=f"{result.why}; in the section for {ports}") if ports else result


def by_rules(policy: Policy, question: Question) -> Verdict:
    address, slot, via, is_outgoing = question
    if is_outgoing and slot is not None:
        return verdict.outgoing(policy, address, slot)
    _require_port(question, [section.ports for section in policy.sections])
    section = policy.section(slot)
    via = links.spelled_as_in(via, [*section.trusted_interfaces, *section.interfaces])
    port = None if slot is None else verdict.configured_port(section, slot)
    result = verdict.decide(verdict.RuleFacts.of(section), verdict.configured(section, address), via, port=port)
    return _in_section(result, section.ports, section.filters_incoming)


def _loaded_rules(running: RunningFilter, known: Metadata) -> Policy | None:
    """The kernel keeps only ranges, so a set's entry comes from the files, if they are still those that were loaded."""
    if running.is_own and known.origin.can_be_read_again:
        with suppress(Error):
            policy = known.origin.read()
            return policy if policy.files.stamps == known.stamps else None
    return None


def by_filter(running: RunningFilter, question: Question) -> Verdict:
    from ..enforce.judge import Judge

    address, slot, via, is_outgoing = question
    judge = Judge(running.loaded)
    known = judge.metadata
    if is_outgoing and slot is not None:
        result = judge.outgoing(address, slot)
        policy = _loaded_rules(running, known) if known.sets and "@" in result.why else None
        return verdict.outgoing(policy, address, slot) if policy else result
    _require_port(question, [section.ports for section in known.sections])
    section = known.section(slot)
    via = links.spelled_as_in(via, [*section.facts.trusted_interfaces, *section.facts.interfaces])
    result, rule = judge(address, slot, via), judge.listed(address, slot).rule
    if known.sets and "@" in rule and rule in result.why and (policy := _loaded_rules(running, known)):
        result = result._replace(why=result.why.replace(rule, verdict.configured(policy.section(slot), address).rule))
    return _in_section(result, section.ports, section.filters_incoming)
