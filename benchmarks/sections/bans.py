"""One `deny` and one `forget`, on an empty filter and on a full one."""

from __future__ import annotations

from alfwrapper.addresses.prefixes import Prefix
from alfwrapper.bpf import layouts
from alfwrapper.bpf.kernel_filter import now
from alfwrapper.enforce import metadata, running

from .. import commands
from ..bench import PORT, Bench, Case, lab, require
from ..results import Samples, Section, Table, Target

_FILL = ("--tag", "feed", "--keep", "--for", "1d")
# The words for `deny`, those for `forget`, and whether the commands run in an SSH session.
_FORMS = {
    "plain": ((), (), False),
    "from an SSH session, with `--kill`": (("--for", "1h", "--kill"), (), True),
    "as fail2ban does it": (
        ("--tag", "jail", "--for", "1h", "--keep", "--kill", "--force"),
        ("--tag", "jail", "--force"),
        False,
    ),
}


def _fill(bench: Bench, name: str) -> int:
    """Leaves room for one entry. The entries have many lengths, so that the check on nesting has work to do."""
    count = bench.pick(layouts.MAX_LIVE - 1, 2000)
    prefixes = (Prefix(6, 0x20010DB8 << 96 | number << 64, 64 + number % 65) for number in range(count))
    bench.lab.ok("deny", name, "--from", bench.lab.write("bans.txt", "\n".join(map(str, prefixes))), *_FILL)
    loaded = running.find(name).loaded
    (grantor,) = metadata.read(loaded).sections[0].grantors
    grant = bytes(layouts.Grant(now() + 3600 * 10**9, int(grantor)))
    for number in range(bench.pick(loaded["grants"].shape.entries, 500)):
        loaded["grants"].put(layouts.prefix_key(Prefix(4, 0x0A000000 + number, 32)), grant)
    require(len(bench.lab.status(name)["live"]) == count, "the filter is not full")
    return count


def run(bench: Bench) -> Section:
    ports = {"empty": PORT, "full": PORT + 1}
    for name, port in ports.items():
        bench.lab.serve("--allow", "127.0.0.0/8", "--knock-source-ports", "7000", name=name, port=port)
    count = _fill(bench, "full")
    script = commands.launcher(bench)[0]
    forgetting: dict[tuple[str, str], Samples] = {}

    def case(form: str, name: str) -> Case:
        deny, forget, in_session = _FORMS[form]
        session = ["env", f"SSH_CONNECTION={commands.ALLOWED} 1 127.0.0.1 {ports[name]}"] if in_session else ["env"]
        forgetting[form, name] = Samples()

        def both(number: int) -> float:
            denying = commands.cost(bench, [*session, script, "deny", name, commands.DENIED, *deny])
            require(lab.dropped(commands.DENIED, ports[name]), "a denied client passes")
            spent = commands.cost(bench, [*session, script, "forget", name, commands.DENIED, *forget])
            require(lab.served(commands.DENIED, ports[name]), "a forgotten client is dropped")
            if number:
                forgetting[form, name].values.append(spent.seconds * 1e3)
            return denying.seconds * 1e3

        return both

    cases = {(form, name): case(form, name) for form in _FORMS for name in ports}
    times = {"deny": bench.interleave("bans", cases, bench.pick(15, 2)), "forget": forgetting}
    rows, targets = [], []
    for verb, spent in times.items():
        for form in _FORMS:
            ratio = spent[form, "full"] / spent[form, "empty"]
            rows.append([f"`{verb}`, {form}", spent[form, "empty"], spent[form, "full"], ratio])
            targets.append(Target(f"`{verb}`, {form}: a full filter's time to an empty one's", ratio, "at most", 1.5))
    caption = f"One command for one address. The full filter has {count:,} kept, timed entries, and knock grants"
    return Section("Bans", [Table(caption, ["command", "ms, empty", "ms, full", "ratio"], rows)], targets)
