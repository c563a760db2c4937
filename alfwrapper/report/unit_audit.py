"""The units that have rules, and whether those are in force. As a program, it judges those of the user who runs it."""

from __future__ import annotations

import fcntl
import glob
import json
import os
import pwd
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from ..enforce import metadata, running
from ..errors import Error
from ..files import shipped
from ..kernel import cgroups, privileges, processes
from ..kernel.bpf import Descriptor
from ..rules.table import RULES
from ..systemd import checks, companion, manager, names, search, steering, tools, units
from ..systemd.manager import UnitProperties
from ..systemd.origin import RULES_FILE
from ..systemd.units import Unit
from .inventory import DRY_RUN, FILTERED, Inventory, is_service_manager, unit_of

IN_FORCE, STOPPED, NOT_IN_FORCE = "in force", "stopped", "not in force"
_RULE_FLAGS = {RULES_FILE, *(rule.flag for rule in RULES.values())}
_USER_SECONDS = 60
_GET_NAMESPACE = 0x894C  # SIOCGSKNS


class UnitState(NamedTuple):
    unit: str
    state: str
    problem: str = ""


class Enforcer(NamedTuple):
    """A running filter."""

    unit: str  # For an unnamed one on a socket that a user's manager holds: the socket's slot.
    is_managers: bool  # Its owner is the user that the unit's manager runs as.
    dry_run: bool
    name: str


def _enforcers(inventory: Inventory, uid: int | None = None) -> list[Enforcer]:
    """Those in this network namespace that could be for the units of this user's manager, or else of the system's."""
    found = []
    for each in (each for each in running.every() if uid in (None, each.loaded.owner)):
        with suppress(Error):
            known = metadata.read(each.loaded)
            found.append(Enforcer(known.unit, each.loaded.owner == (uid or 0), known.dry_run, each.loaded.label.name))
    # A filter does not know its unit if it was attached without privilege, or from a shell script.
    for entry in inventory.listeners:
        if (coverage := inventory.coverage(entry)).state in (FILTERED, DRY_RUN) and not coverage.unit:
            for pid in inventory.pids(entry.inode):
                user = re.search(r"/user@(\d+)\.service/", cgroups.name_of(pid))
                if uid == (int(user[1]) if user else None):
                    unit = str(entry.slot) if is_service_manager(pid) else unit_of(pid)
                    found.append(
                        Enforcer(unit, bool(user), coverage.state == DRY_RUN, coverage.filter.rpartition("/")[2])
                    )
    return found


def _in_own_namespace(loaded: UnitProperties) -> list[Enforcer]:
    """For a system unit that has a network namespace of its own."""
    with suppress(OSError, Error):
        path = f"/proc/{loaded.value('MainPID')}/ns/net"
        if loaded.name.endswith(".socket"):
            handle = Descriptor(fcntl.ioctl(manager.unit_sockets(loaded, anywhere=True)[0], _GET_NAMESPACE))
            path = f"/proc/self/fd/{handle.fd}"
        with processes.network_at(path):
            return _enforcers(Inventory())
    return []


def _commands(unit: Unit) -> Iterator[list[str]]:
    """The words of each Exec line that starts alfwrapper, up to those of the program."""
    for section, key in (("Socket", "ExecStartPost"), ("Service", "ExecStartPre"), ("Service", "ExecStart")):
        for line in unit.values(section, key):
            if "alfwrapper" in line.value:
                yield line.value.partition(" -- ")[0].replace("=", " ").split()


def _loads_a_filter(words: list[str]) -> bool:
    if "attach" in words:
        return "xdp" in words or ("--unit" in words and "--verify" not in words)
    return "run" in words and not _RULE_FLAGS.isdisjoint(words)


def _has_failed(loaded: UnitProperties) -> bool:
    """Restart= can keep a unit that never starts from counting as failed."""
    has_tried = loaded.value("Result") not in ("", "success") or loaded.value("NRestarts") not in ("", "0")
    state = loaded.value("ActiveState")
    return state == "failed" or (state in ("activating", "deactivating") and has_tried)


def _enforcement(loaded: UnitProperties, unit: Unit, filters: list[Enforcer], failed: set[str]) -> UnitState | None:
    name, is_active = loaded.name, loaded.value("ActiveState") in ("active", "reloading")
    word = shlex.quote(name)
    see_log = f"see `journalctl {'--user ' if unit.user else ''}-u {word}`"
    if companion.name_for(name) in failed and not is_active:
        return UnitState(name, NOT_IN_FORCE, f"its filter could not be attached; {see_log}")
    commands = list(filter(_loads_a_filter, _commands(unit)))
    if not (commands or unit.rule_lines()):
        return None
    has_hook = any("--unit" in words for words in commands) or companion.is_required_by(unit)
    if has_hook or not commands:
        checks.require_enforced(unit)
    if (service := checks.lender(unit)) and all(RULES[line.key].is_outgoing for line in service.rule_lines()):
        return None  # There is nothing to put on the socket.
    holders = {name if commands or checks.is_service(unit) else unit.service}
    if unit.user:
        holders.update(str(address.endpoint.slot) for address in checks.addresses(unit))
    elif is_active and (loaded.value("PrivateNetwork") == "yes" or loaded.value("NetworkNamespacePath")):
        filters = [*filters, *_in_own_namespace(loaded)]
    # A hook runs as its manager's user. Another user's unit may have the same name, and its filter must not stand in.
    found = [each for each in filters if each.unit in holders and (each.is_managers or not has_hook)]
    if found and all(each.dry_run for each in found):
        fix = f"to enforce the rules, remove DryRun= and run `alfwrapper reload {found[0].name}`"
        return UnitState(name, NOT_IN_FORCE, f"this is a dry run; {fix}")
    if found:
        return UnitState(name, IN_FORCE)
    if _has_failed(loaded):
        return UnitState(name, NOT_IN_FORCE, f"the unit has failed; {see_log}")
    is_done = loaded.value("SubState") == "exited" and not any("xdp" in words for words in commands)
    if is_done and has_hook and checks.has_late_commands(unit):
        cause = "it is active without a cgroup, so its reload and stop commands have no filter"
        return UnitState(name, NOT_IN_FORCE, f"{cause}; remove RemainAfterExit=")
    if is_active and (commands or has_hook) and not is_done:
        # systemd would stop a socket unit, and then refuse to start it beside its running service.
        restart = f"systemctl {'--user ' if unit.user else ''}restart {word}"
        fix = f"alfwrapper attach --unit {word}" if has_hook else restart
        return UnitState(name, NOT_IN_FORCE, f"it is active, and has no filter; run `{fix}`")
    return UnitState(name, STOPPED)


def _judge(loaded: UnitProperties, user: bool, filters: list[Enforcer], failed: set[str]) -> UnitState | None:
    unit = Unit(loaded.name, user, loaded.origin().unit_files)
    state = _enforcement(loaded, unit, filters, failed)
    try:
        if not user:
            steering.require_none_in(unit)
    except Error as error:
        state = state or UnitState(loaded.name, IN_FORCE if loaded.value("ActiveState") == "active" else STOPPED)
        return state._replace(problem="; also ".join(filter(None, (state.problem, str(error)))))
    return state


def _states(loaded: list[UnitProperties], user: bool, filters: list[Enforcer]) -> Iterator[UnitState]:
    # systemd forgets stopped units, and does not know new drop-ins, so the folders are searched too.
    found = (each.unit for each in search.files_in(units.folders(user)))
    named = {name for name in found if name.endswith((".service", ".socket"))}
    mentions_us, candidates = cache(search.mentions_us), {}
    for each in loaded:
        is_named = not named.isdisjoint((*each.value("Names").split(), names.template(each.name)))
        if is_named or any(map(mentions_us, each.origin().unit_files)):
            candidates[each.name] = each
    for name in named.difference(*(each.value("Names").split() for each in loaded)) - candidates.keys():
        if not re.search(r"[@-]\.\w+$", name):
            candidates[name] = UnitProperties(name, f"Id={name}\nLoadState=loaded\nActiveState=inactive")
    failed = {each.name for each in loaded if each.value("ActiveState") == "failed"}
    for name, each in sorted(candidates.items()):
        if names.is_for_one_connection(name) or companion.is_one_or_its_cleanup(name):
            continue
        try:
            if state := _judge(each, user, filters, failed):
                yield state
        except units.NoSuchUnit:
            continue  # A drop-in that outlived its unit.
        except Error as error:
            yield UnitState(each.name, NOT_IN_FORCE, str(error))


def system_units() -> list[UnitProperties]:
    return list(manager.every_unit()) if os.path.isdir("/run/systemd/system") else []


def socket_units(loaded: list[UnitProperties]) -> dict[int, str]:
    """The active ones, by slot."""
    found: dict[int, str] = {}
    for each in (each for each in loaded if each.value("ActiveState") == "active" and each.has_ip_socket()):
        with suppress(Error):
            found.update((address.endpoint.slot, each.name) for address in each.addresses())
    return found


def of_system(loaded: list[UnitProperties], inventory: Inventory) -> Iterator[UnitState]:
    return _states(loaded, False, _enforcers(inventory))


def of_users(inventory: Inventory, unchecked: list[str]) -> Iterator[UnitState]:
    """For each manager that runs. Root opens no file that a user's unit names, so a process of that user does."""
    for path in sorted(glob.glob("/run/user/[0-9]*/systemd/private")):
        name = privileges.user_name(uid := int(path.split("/")[3]))
        try:
            user = pwd.getpwuid(uid)
            done = subprocess.run(
                shipped.python("report.unit_audit"),
                input=json.dumps(_enforcers(inventory, uid)),
                env={**shipped.ENVIRONMENT, "HOME": user.pw_dir, "XDG_RUNTIME_DIR": f"/run/user/{uid}"},
                user=uid, group=user.pw_gid, extra_groups=os.getgrouplist(user.pw_name, user.pw_gid), cwd="/",
                start_new_session=True, capture_output=True, text=True, errors="replace", timeout=_USER_SECONDS,
            )  # fmt: skip
            if done.returncode:
                raise Error(done.stderr.strip().rpartition("\n")[2])
            for unit, state, problem in json.loads(done.stdout):
                yield UnitState(f"{name}/{unit}", str(state), problem and f"as {name}: {problem}")
        except (Error, OSError, KeyError, TypeError, ValueError, subprocess.TimeoutExpired) as error:
            unchecked.append(f"the units of the user {name}: {error}")


def main() -> int:
    filters, loaded = [Enforcer(*row) for row in json.load(sys.stdin)], []
    # Through env, because root's commands are otherwise not told where a user's manager is.
    systemctl = ("env", f"XDG_RUNTIME_DIR={os.environ['XDG_RUNTIME_DIR']}", "systemctl", "--user")
    done = tools.run(*systemctl, "show", "--all", "--", "*.service", "*.socket")
    for shown in filter(None, done.stdout.split("\n\n")):
        with suppress(Error):
            loaded.append(UnitProperties("", shown))
    print(done.stderr, file=sys.stderr)
    print(json.dumps(list(_states(loaded, True, filters))))
    return done.returncode
