"""Where a service may connect."""

import random

import pytest
from lab import PORT, PYTHON, ROOT, dropped, served
from own_ports import Program, upstream

from alfwrapper.addresses.prefixes import BITS, Prefix, parse_address
from alfwrapper.enforce import running
from alfwrapper.enforce.judge import Judge
from alfwrapper.kernel.sockets import Endpoint
from alfwrapper.rules import verdict
from alfwrapper.systemd.origin import Origin

RUN = ("run", "--name", "web")
REFUSED = "PermissionError"


@pytest.mark.parametrize("how", ["tcp", "fastopen", "mptcp", "udp", "sendto", "control"])
def test_every_way_out_reaches_the_allowed_destination_and_fails_at_once_elsewhere(lab, how):
    upstream(lab, 5432)
    upstream(lab, 5433)
    program = Program(lab, *RUN, "--connect-allow", "127.0.0.5 2001:db8::5 port 5432", "--user", "nobody")
    for allowed, other in (
        ("127.0.0.5", "127.0.0.6"),
        ("2001:db8::5", "2001:db8::6"),
        ("::ffff:127.0.0.5", "::ffff:127.0.0.6"),
    ):
        answers = [program.ask(how, *where) for where in ((allowed, 5432), (allowed, 5433), (other, 5432))]
        assert answers == ["ping", REFUSED, REFUSED]


def test_source_route_takes_no_packet_past_the_rules(lab):
    """The program is root, since later kernels ask for privilege. Debian's do not, and a guest test covers them."""
    script = lab.write("ways_out.py", (ROOT / "tests/guest/inside/ways_out.py").read_text())
    ways = ["plain", "harmless-option", "option", "control-message", "tcp-option", "routing-header"]
    for rule, routed in (("any", "left"), ("127.0.0.5 2001:db8::5", "stopped")):
        rules = ("--allow", "any") if rule == "any" else ("--connect-allow", rule)
        said = lab.ok("run", *rules, "--", PYTHON, script, *ways)
        assert said.split() == ["left", "left", *[routed] * 4]


def test_unspecified_address_counts_as_this_machine(lab):
    upstream(lab, 5432)
    program = Program(lab, *RUN, "--connect-deny", "localhost")
    assert [program.ask("tcp", host, 5432) for host in ("0.0.0.0", "::", "::ffff:0.0.0.0", "2001:db8::5")] == [
        *[REFUSED] * 3,
        "ping",
    ]


@pytest.mark.parametrize("kind", ["tcp", "udp"])
def test_unspecified_address_does_not_lead_to_the_address_that_the_socket_is_bound_to(lab, kind):
    upstream(lab, 5432)
    program = Program(lab, *RUN, "--connect-allow", "127.0.0.1 ::1")
    tried = (("127.0.0.6", "0.0.0.0"), ("::ffff:127.0.0.6", "::ffff:0.0.0.0"), ("2001:db8::6", "::"))
    peers = [program(f"peer_of({kind!r}, {source!r}, {host!r}, 5432)") for source, host in tried]
    assert peers == ["127.0.0.1", "::ffff:127.0.0.1", "::1"]
    assert not program(f"peer_of({kind!r}, '::ffff:127.0.0.6', '::', 5432)").startswith("::ffff:")


def test_dry_run_of_one_port_leaves_outgoing_rules_in_force(lab):
    upstream(lab, 5432)
    first = ("--port", PORT, "--allow", "127.0.0.2", "--connect-allow", "127.0.0.5")
    program = Program(lab, *RUN, *first, "--port", PORT + 1, "--allow", "127.0.0.2", "--dry-run").listen(PORT + 1)
    assert [program.ask("tcp", host, 5432) for host in ("127.0.0.5", "127.0.0.6")] == ["ping", REFUSED]
    assert served("127.0.0.3", PORT + 1)


def test_port_flag_is_never_taken_for_a_destination_s_port(lab):
    for words in (
        ("--connect-allow", "10.9.0.2", "--port", 443),
        ("--port", 443, "--connect-deny", "any", "--dry-run"),
    ):
        assert "port 443'" in lab.fails("check", *words)
    said = lab.ok("check", "--connect-allow", "any port 53", "--port", 80, "--allow", "::1")
    assert said == "ConnectAllow=any port 53\n[80] Allow=::1\nok\n"


def test_explain_knows_a_ban_on_a_filter_with_outgoing_rules_alone(lab):
    Program(lab, *RUN, "--connect-deny", "192.0.2.1").listen(PORT)
    lab.ok("deny", "web", "--for", "1h", "127.0.0.2")
    assert dropped("127.0.0.2") and served("127.0.0.3")
    assert [lab.run("explain", host, "--name", "web").returncode for host in ("127.0.0.2", "127.0.0.3")] == [1, 0]


def test_outgoing_rules_leave_clients_and_the_replies_to_them_alone(lab):
    program = Program(lab, *RUN, "--connect-deny", "any").listen(PORT)
    assert all(served(source, udp=udp) for source in ("127.0.0.2", "2001:db8::2") for udp in (False, True))
    assert program(f"sockets['udp', {PORT}].sendto(b'x', ('::ffff:127.0.0.2', 53))") == REFUSED
    assert "no way to reach this machine's DNS resolver" in program.end()


@pytest.mark.parametrize("kind", ["tcp", "udp"])
def test_they_hold_beside_listen_and_for_the_socket_that_it_made(lab, kind):
    upstream(lab, 5432)
    program = Program(lab, *RUN, "--listen", f"{kind}:{PORT}", "--allow", "127.0.0.2", "--connect-allow", "127.0.0.5")
    program(f"inherit({kind!r}, {PORT}, 3)")
    assert served("127.0.0.2", udp=kind == "udp") and dropped("127.0.0.3", udp=kind == "udp")
    assert [program.ask("tcp", host, 5432) for host in ("127.0.0.5", "127.0.0.6")] == ["ping", REFUSED]
    if kind == "udp":
        assert program(f"sockets['udp', {PORT}].sendto(b'x', ('::ffff:127.0.0.6', 5432))") == REFUSED


def test_dry_run_gives_lines_that_let_the_same_traffic_through(lab):
    upstream(lab, 5432)
    rules = lab.write("rules", "ConnectAllow=127.0.0.1\nDryRun=yes")
    program = Program(lab, *RUN, "--rules", rules)
    tried = (("tcp", "127.0.0.5"), ("sendto", "2001:db8::5"))
    assert [program.ask(how, host, 5432) for how, host in tried] == ["ping", "ping"]
    lines = [
        line[line.index("ConnectAllow=") :] for line in lab.ok("status", "web").splitlines() if "ConnectAllow=" in line
    ]
    lab.write("rules", "\n".join(lines))
    lab.ok("reload", "web")
    assert [program.ask(how, host, 5432) for how, host in (*tried, ("tcp", "127.0.0.6"))] == ["ping", "ping", REFUSED]


def test_they_are_an_error_where_nothing_enforces_them(lab):
    rule = ("--connect-deny", "127.0.0.5")
    lab.neighbour()
    program = Program(lab).listen(PORT)
    assert "cannot see where its program connects" in lab.fails("attach", "--pid", program.pid, "--port", PORT, *rule)
    assert "XDP" in lab.fails("xdp", "attach", "veth0", "--deny", "10.9.0.0/16", *rule)
    assert "broker" in lab.fails("run", "--listen", 5000, *rule, "--", "true", user=1234)
    lab.write(
        "web.socket",
        "[Socket]\nListenStream=80\nExecStartPost=+alfwrapper attach --unit %n\n[X-Alfwrapper]\nConnectDeny=any",
    )
    assert "web.socket:5: ConnectDeny= cannot be enforced" in lab.fails("check", "--unit", "./web.socket")


@pytest.mark.parametrize("value", ["10.0.0.1:5432", "10.0.0.1 5432", "port 53", "10.0.0.1 port", "[::1]:53"])
def test_misplaced_port_is_refused_with_the_form_to_write(lab, value):
    assert "10.1.0.5 port 5432" in lab.fails("check", "--connect-allow", value)


@pytest.mark.parametrize("seed", range(4))
def test_kernel_agrees_with_explain(lab, seed):
    chance, rules = random.Random(seed), lab.write("rules", "ConnectDeny=any")
    program = Program(lab, *RUN, "--rules", rules)
    for _ in range(3):
        lines, hosts = [], set()
        for _ in range(chance.randint(1, 8)):
            near = parse_address(chance.choice(["127.1.0.0", "2001:db8:1::"]))
            bits = BITS[near.version]
            prefix = Prefix(near.version, near.network | chance.getrandbits(4), bits).widened(
                bits - chance.randint(0, 4)
            )
            ports = chance.choice(["", " port 80", " port 80:udp 443", " port 79-81:tcp", " port 65535"])
            lines.append(
                f"{chance.choice(['ConnectAllow', 'ConnectDeny'] if seed else ['ConnectDeny'])}={prefix}{ports}"
            )
            hosts.update(
                Prefix(near.version, n, bits)
                for n in (prefix.network - 1, prefix.network, prefix.last, prefix.last + 1)
            )
        lab.write("rules", "\n".join(lines))
        lab.ok("reload", "web", "--force")
        policy, judge = Origin([("--rules", str(rules))]).read(), Judge(running.find("web").loaded)
        probes = [
            (tcp, host, port) for tcp in (True, False) for host in sorted(hosts) for port in (79, 80, 82, 443, 65535)
        ]
        kernel = program(f"[may_reach(*each) for each in {[(tcp, str(host), port) for tcp, host, port in probes]}]")
        assert kernel == [
            verdict.outgoing(policy, host, Endpoint(tcp, "::", port).slot).passes for tcp, host, port in probes
        ]
        assert kernel == [judge.outgoing(host, Endpoint(tcp, "::", port).slot).passes for tcp, host, port in probes]
        for (tcp, host, port), passes in chance.sample(list(zip(probes, kernel)), 2):
            asked = ("explain", host, "--outgoing", "--port", f"{port}:{'tcp' if tcp else 'udp'}", "--rules", rules)
            assert lab.run(*asked).returncode == (0 if passes else 1)
