"""Checks a user's C filter as far as this process's privilege allows, and leaves nothing running."""

from __future__ import annotations

import os
import re

from ..bpf import set_entries
from ..bpf.compiler import Compiled, compile_filter
from ..bpf.compiler.driver import MapsNeedPrivilege
from ..bpf.compiler.source import Source, locate
from ..bpf.loader import Loader
from ..bpf.own_filter import OwnFilter
from ..enforce.targets.socket_filter import require_attachable
from ..errors import CompileError, Error, warn
from ..kernel import privileges
from ..rules.model import Policy


def _compiled(policy: Policy, variant: str) -> Compiled:
    compiled = compile_filter(locate(policy.filter), {"ALF_TCP": int(variant == "tcp")})
    for fault in compiled.faults():
        raise CompileError(fault)
    return compiled


def _load(policy: Policy, variants: list[str]) -> str:
    for variant in variants:
        _compiled(policy, variant)
    loader = Loader(os.geteuid(), own=OwnFilter(policy, variants))
    require_attachable(loader.create("check", policy.kinds, variants, (), 1))
    return ""


def _compile(policy: Policy, variants: list[str]) -> str:
    source = Source(locate(policy.filter), {})
    left_out = "the kernel's verifier"
    for variant in variants:
        try:
            set_entries.parse(policy, source, _compiled(policy, variant).tables)
        except MapsNeedPrivilege:
            left_out = "the maps, the keys and values of Set=, and the kernel's verifier"
            words = set(re.findall(r"\w+", "\n".join(source.users_lines())))
            if "filter" not in words:
                raise Error(
                    f"{source.path}: there is no entry function; write `int filter(struct __sk_buff *skb)`"
                ) from None
            for name, _, _, rule in policy.sets:
                if name not in words:
                    raise Error(f"{rule}: {source.path} has no map {name}; check the spelling") from None
    return f"the C filter compiles, but without root or CAP_BPF these were not checked: {left_out}"


def check_filter(policy: Policy, variants: list[str]) -> str:
    """Returns the limits of the result, if any. With no `variants`, the filter may be for TCP, UDP or both."""
    check = _load if privileges.can_load() else _compile
    try:
        return check(policy, variants or ["tcp", "udp"])
    except CompileError as error:
        for variant in () if variants else ("tcp", "udp"):
            try:
                limits = check(policy, [variant])
            except CompileError:
                continue
            warn(f"on {'UDP' if variant == 'tcp' else 'TCP'}: {str(error).splitlines()[0]}")
            return "; ".join(filter(None, (f"the C filter works on {variant.upper()} sockets only", limits)))
        raise
