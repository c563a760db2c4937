"""Random mixes of every stock rule that `explain` can judge, held against real packets."""

import random

import pytest
from lab import PORT, client, served, tap
from own_ports import Program

from alfwrapper.addresses.prefixes import parse_address
from alfwrapper.enforce import running
from alfwrapper.enforce.judge import Judge
from alfwrapper.kernel.sockets import Endpoint
from alfwrapper.rules.model import Reads
from alfwrapper.rules.table import RULES

SOURCES = {"veth0": ["10.1.0.2", "10.1.0.3", "fd01::2"], "veth1": ["10.2.0.2", "fd02::3"], "lo": ["127.0.0.2", "::1"]}
PREFIXES = ["10.0.0.0/8", "10.1.0.0/24", "10.1.0.2", "10.1.0.2/31", "10.2.0.2", "fc00::/7", "fd01::2", "localhost"]
MARKER = "127.9.9.9"
PORTS = (PORT, PORT + 1)


def makers(lab, chance):
    def prefixes():
        return " ".join(chance.sample(PREFIXES, chance.randint(1, 2)))

    def list_file():
        return lab.write(f"list{chance.getrandbits(32)}", "\n".join(chance.sample(PREFIXES[:-1], 2)))

    def interfaces():
        return " ".join(chance.sample(list(SOURCES), chance.randint(1, 2)))

    return {
        **dict.fromkeys(("Allow", "Deny", "Trust"), prefixes),
        **dict.fromkeys(("AllowFile", "DenyFile"), list_file),
        **dict.fromkeys(("Interface", "TrustInterface"), interfaces),
        "KnockKeyFile": lambda: "laptop.key",
        "KnockSourcePorts": lambda: "7100,7200",
        "Knock": lambda: "7000,9000,8000",
        "DryRun": lambda: "yes",
    }


def test_every_rule_that_explain_judges_is_drawn(lab):
    """The tests of XDP, of the machine and of outgoing rules have the others. Log= and Reject= change no verdict."""
    judged = {key for key, rule in RULES.items() if rule.only_admits or rule.reads in (Reads.ADDRESS, Reads.INTERFACE)}
    settings = {key for key, rule in RULES.items() if rule.requires or rule.is_outgoing}
    assert set(makers(lab, random.Random())) == judged - settings - {"Discovery", "Log", "Reject"}


@pytest.mark.parametrize("target", ["socket", "cgroup"])
def test_kernel_agrees_with_explain_for_every_stock_rule(lab, target):
    hosts = {"veth0": lab.neighbour("veth0", 1), "veth1": lab.neighbour("veth1", 2)}
    chance, key = random.Random(target), lab.key()
    make = makers(lab, chance)
    first = "".join(f"{name}={value()}\n" for name, value in make.items()) + f"[X-Alfwrapper {PORT + 1}]\nAllow=::1"
    listens = [word for port in PORTS for word in ("--listen", f"udp:{port}")] if target == "socket" else []
    program = Program(lab, "run", "--name", "web", *listens, "--rules", lab.write("rules", first))
    for fd, port in enumerate(PORTS, 3):
        program(f"inherit('udp', {port}, {fd})" if listens else f"listen('udp', {port})")

    def send(via, source, port):
        if via == "lo":
            return tap(source, port, udp=True)
        with hosts[via].entered(), client(source, udp=True) as sock:
            sock.sendto(b"x", (source[:-1] + "1", port))

    outcomes = set()
    for _ in range(12):
        sections = []
        for title, names in (("", list(make)), (f" {PORT + 1}", [name for name in make if name != "Knock"])):
            drawn = [name for name in names if chance.random() < (0.1 if name == "DryRun" or "Knock" in name else 0.3)]
            # What would open in silence is refused, so it is said. The plain section may have address rules.
            is_open = not any(name.startswith(("Allow", "Knock")) for name in drawn)
            said = ["Allow=any"] if is_open and (title or {*drawn} <= {"Trust", "TrustInterface", "DryRun"}) else []
            sections += [f"[X-Alfwrapper{title}]", f"Trust={MARKER}", *(f"{name}={make[name]()}" for name in drawn)]
            sections += said
        lab.write("rules", "\n".join(sections))
        lab.ok("reload", "web", "--force")
        entry = chance.choice(PREFIXES)
        lab.ok(chance.choice(["allow", "deny"]), "web", entry)
        if "KnockKeyFile=laptop.key" in sections:
            lab.ok("knock", "::1", chance.choice(PORTS), "--key", key, "--udp")
        judge = Judge(running.find("web").loaded)
        for port in PORTS:
            program("peers.clear()")
            probes = [(via, source) for via, sources in SOURCES.items() for source in sources]
            for via, source in probes:
                send(via, source, port)
            assert served(MARKER, port, udp=True)
            expected = {
                source
                for via, source in probes
                if judge(parse_address(source), Endpoint(False, "::", port).slot, via).passes
            }
            assert set(program("peers")) - {MARKER} == expected, sections
            outcomes.add(frozenset(expected))
        via, source = chance.choice(probes)
        asked = ("explain", source, "--via", via, "--port", f"{port}:udp", "--name", "web")
        assert lab.run(*asked).returncode == (0 if source in expected else 1)
        lab.ok("forget", "web", entry)
    assert len(outcomes) > 8
