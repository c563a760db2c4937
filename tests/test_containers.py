"""A container's two filters, on a leaf cgroup behind a veth. tests/guest has the runtimes themselves."""

import json
import socket

import pytest
from lab import connect, dropped, echoes, served, sh
from machine_lab import Agent

from alfwrapper.addresses import prefixes
from alfwrapper.addresses.ports import UDP
from alfwrapper.containers import labels
from alfwrapper.containers.docker import Docker
from alfwrapper.containers.model import FORWARDED, HOST, SHARED, Container, Inspected, Published, Subnet
from alfwrapper.containers.source import Source
from alfwrapper.control.apply import Caution
from alfwrapper.control.containers import filtering, gate, rules_file
from alfwrapper.enforce.targets.container import filters_inside
from alfwrapper.errors import Error
from alfwrapper.kernel import sockets
from alfwrapper.report import reaching
from alfwrapper.report.containers import misnamed
from alfwrapper.report.explaining import Question
from alfwrapper.report.inventory import Inventory
from alfwrapper.rules import building, verdict
from alfwrapper.rules.model import Setting

FRIEND, STRANGER, FRIEND6, STRANGER6 = "10.1.0.2", "10.1.0.3", "fd01::2", "fd01::3"
HOST4, HOST6, GATEWAY, INSIDE, NEIGHBOUR = "10.1.0.1", "fd01::1", "10.2.0.1", "10.2.0.2", "10.2.0.3"
WIKI = Container(
    "docker", "0" * 64, "wiki", {}, {}, subnets=(Subnet("10.2.0.0/24", GATEWAY),), ports=(Published("::", 8080, 80),)
)
FRIENDS = {"alfwrapper.allow": f"{FRIEND} {FRIEND6}"}


class Rig:
    """Clients reach port 80 by a route, and port 8080 on a socket of the host, as they reach Docker's proxy."""

    def __init__(self, lab):
        self.lab, self.far, inner = lab, lab.neighbour(), lab.neighbour("veth1", 2)
        self.cgroup = lab.cgroup() / WIKI.scope
        self.cgroup.mkdir()
        sh("echo 1 >/proc/sys/net/ipv4/ip_forward")
        lab.callback(sh, "rm -rf /var/lib/alfwrapper/last-good/container:wiki /var/lib/alfwrapper/kept-entries.*")
        with self.far.entered():
            sh(f"ip route add default via {HOST4}")
        with inner.entered():
            sh(f"ip route add default via {GATEWAY}")
            self.program = Agent(lab, self.cgroup).listen(80, 81)
        self.host_cgroup = lab.cgroup()
        proxy = Agent(lab, self.host_cgroup)
        self.proxy = lab.enter_context(sockets.take(proxy.process.pid, proxy("result = listen(8080).fileno()")))

    def put(self, container=WIKI, **changes):
        filtering.put(container._replace(**changes), str(self.cgroup), [self.proxy], Caution.STARTING)

    def admitted(self):
        """Both ways in must agree, and so must both address families."""
        found = set()
        with self.far.entered():
            for v4, v6 in ((FRIEND, FRIEND6), (STRANGER, STRANGER6)):
                ways = ((v4, 80, INSIDE), (v4, 8080, HOST4), (v6, 8080, HOST6))
                (is_dropped,) = {dropped(source, port, to=to) for source, port, to in ways}
                found |= set() if is_dropped else {v4}
        return found


@pytest.fixture
def rig(lab, etc):
    return Rig(lab)


def passes(container, client, port, is_closed=False, is_outer=False):
    policy = building.build(Source(container, is_closed, is_outer).settings(None), False, "no rules")
    section = policy.section(port)
    return verdict.decide(
        verdict.RuleFacts.of(section), verdict.configured(section, prefixes.parse_address(client))
    ).passes


def test_labels_hold_inside_and_on_the_published_port_and_end_with_the_labels(rig):
    rig.put(labels=FRIENDS)
    assert rig.admitted() == {FRIEND}
    assert served(GATEWAY, 80, to=INSIDE)
    assert rig.lab.status("wiki")["published"] == [{"address": "tcp:[::]:8080", "port": 80}]
    assert "# Allow=10.1.0.2 fd01::2" in rig.lab.ok("show")
    assert "remove its labels" in rig.lab.fails("detach", "wiki")
    by_hand = ("attach", "--cgroup", rig.cgroup, "--name", "wiki2", "--allow", "any")
    assert "protect --container wiki --add" in rig.lab.fails(*by_hand)
    rig.put()
    assert rig.admitted() == {FRIEND, STRANGER}
    assert not filters_inside(str(rig.cgroup))
    rig.lab.ok(*by_hand)
    with pytest.raises(Error, match="alfwrapper detach wiki2"):
        rig.put(labels=FRIENDS)


def test_a_ban_by_name_covers_both_filters_ends_connections_and_outlasts_the_container(rig):
    rig.put(labels={"alfwrapper.allow": "any"})
    with rig.far.entered():
        earlier = rig.lab.enter_context(connect(STRANGER, 80, INSIDE))
    assert echoes(earlier)
    assert "ended: 1" in rig.lab.ok("deny", "wiki", STRANGER, STRANGER6, "--kill")
    with pytest.raises(ConnectionResetError):
        earlier.recv(4)
    assert rig.admitted() == {FRIEND}
    rig.put()
    rig.put(labels={"alfwrapper.allow": "any"}, id="1" * 64)
    assert rig.admitted() == {FRIEND}
    rig.lab.ok("forget", "container:wiki", STRANGER, STRANGER6)
    assert rig.admitted() == {FRIEND, STRANGER}


def test_explain_judges_a_published_port_by_the_containers_own(rig, etc):
    def ask(client):
        question = Question(prefixes.parse_address(client), 8080, "veth0", False)
        found = Inspected(WIKI._replace(ports=(Published("0.0.0.0", 8080, 80),)), rig.program.process.pid)
        (answer,) = reaching._at_containers(question, 8080, [found], Inventory())
        return answer.passes, *answer.commands

    etc("alfwrapper/containers/wiki.rules", f"[X-Alfwrapper 80]\nAllow={FRIEND} {FRIEND6}\n")
    rig.put()
    assert rig.admitted() == {FRIEND}
    command = f"alfwrapper protect --container wiki --add --port 80:tcp --allow {STRANGER}"
    assert (ask(FRIEND), ask(STRANGER)) == ((True,), (False, command))
    assert command in rig.lab.run("explain", STRANGER, "--port", "8080").stdout  # That is the proxy's socket.


def test_status_by_the_name_shows_both_filters(rig):
    rig.put(labels=FRIENDS)
    assert [each["name"] for each in json.loads(rig.lab.ok("status", "wiki", "--json"))["filters"]] == [
        "wiki",
        "wiki@host",
    ]


def test_a_file_replaces_the_labels_and_a_lost_line_opens_nothing(rig, etc):
    def write(rules):
        etc("alfwrapper/containers/wiki.rules", f"[X-Alfwrapper]\n{rules}\n")

    etc("alfwrapper/sets/office.set", f"[Set]\nAddress={STRANGER} {STRANGER6}\n")
    write("Allow=@office")
    rig.put(labels=FRIENDS)
    assert rig.admitted() == {STRANGER}
    write(f"Allow={FRIEND} {FRIEND6}")
    rig.lab.ok("reload", "wiki")
    assert rig.admitted() == {FRIEND}
    assert f"--container wiki --add --allow {STRANGER}" in rig.lab.run("explain", STRANGER, "--port", "8080").stdout

    write("Deny=192.0.2.1")
    assert "would open" in rig.lab.fails("reload", "wiki")
    with pytest.raises(filtering.Unenforceable, match=r"wiki.rules: .* would open .* --container wiki --rules"):
        rig.put()
    assert rig.admitted() == {FRIEND}
    rig.lab.ok("reload", "wiki", "--force")
    rules_file.require_no_opening("container:wiki")
    assert rig.admitted() == {FRIEND, STRANGER}


def test_a_signed_knock_on_the_published_port_opens_the_container(rig, etc):
    key = rig.lab.key()
    etc("alfwrapper/containers/wiki.rules", f"[X-Alfwrapper 80]\nKnockKeyFile={key}\n")
    rig.put()
    assert rig.admitted() == set()
    with rig.far.entered():
        rig.lab.ok("knock", HOST4, 8080, "--key", key)
        assert served(FRIEND, 80, to=INSIDE)
        assert dropped(STRANGER, 80, to=INSIDE)


def test_a_rate_a_dry_run_and_watch_work_by_the_name(rig):
    rig.put(labels={"alfwrapper.allow": "any", "alfwrapper.rate": "1/h"})
    with rig.far.entered():
        assert [dropped(FRIEND, 80, to=INSIDE) for _ in range(2)] == [False, True]
    rig.put()
    filtering.put(WIKI._replace(labels={**FRIENDS, "alfwrapper.dry-run": "yes"}), str(rig.cgroup), [], Caution.FORCED)
    watcher = rig.lab.spawn("watch", "wiki", "--json")
    assert "watching" in watcher.stderr.readline()
    with rig.far.entered():
        assert served(STRANGER, 80, to=INSIDE)
    event = json.loads(watcher.stdout.readline())
    assert (event["name"], event["source"], event["port"], event["dry_run"]) == ("wiki", STRANGER, 80, True)


def test_outgoing_rules_leave_it_its_neighbours_but_not_the_host(rig):
    rig.put(labels={"alfwrapper.connect-allow": f"{FRIEND} port 7000"})

    def is_refused(host, port):
        return rig.program(f"result = socket.socket(type=socket.SOCK_DGRAM).connect_ex(({host!r}, {port}))") != 0

    allowed = [(FRIEND, 7000), (NEIGHBOUR, 5432), (GATEWAY, 53), ("127.0.0.11", 53)]
    refused = [(FRIEND, 7001), (STRANGER, 7000), (GATEWAY, 22)]
    assert [each for each in (*allowed, *refused) if is_refused(*each)] == refused
    assert rig.admitted() == {FRIEND, STRANGER}


def test_the_gate_keeps_a_proxy_closed_to_other_machines_until_it_is_opened(rig):
    gate.close(path := str(rig.host_cgroup))
    assert [each.port for each in gate.closed_sockets(path)] == [8080]
    assert served("127.0.0.1", 8080)
    with rig.far.entered():
        assert not served(FRIEND6, 8080, to=HOST6, wait=0.5)
    gate.open_for(path, [sockets.cookie(rig.proxy)])
    with rig.far.entered():
        assert served(FRIEND6, 8080, to=HOST6)
    assert not gate.closed_sockets(path)


@pytest.mark.parametrize("is_outer", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"image_labels": {"alfwrapper.allow": "any"}},
        {"labels": {"alfwrapper.connect-allow": "any"}},
        {"labels": {"alfwrapper.allow": "any", "alfwrapper.dry-run": "yes"}},
        {"labels": {"alfwrapper.80.allow": "any", "alfwrapper.80.dry-run": "yes"}},
        {"labels": {"alfwrapper.443.allow": "any"}},
    ],
)
def test_only_its_own_enforced_rules_open_a_container_on_a_closed_machine(changes, is_outer):
    port = 8080 if is_outer else 80
    assert not passes(WIKI._replace(**changes), FRIEND, port, True, is_outer)
    assert passes(WIKI._replace(**changes), NEIGHBOUR, port, True, is_outer)
    assert passes(WIKI._replace(**{**changes, "labels": {"alfwrapper.80.allow": "any"}}), FRIEND, port, True, is_outer)


def test_until_the_published_ports_are_known_only_the_named_ones_are_open():
    starting = WIKI._replace(labels={"alfwrapper.8080.allow": FRIEND}, ports=None)
    assert [passes(starting, FRIEND, port) for port in (80, 8080)] == [False, True]


def test_a_container_on_the_hosts_network_is_left_to_the_machine():
    assert Source(WIKI._replace(network=HOST, image_labels={"alfwrapper.allow": "any"}), True).settings(None) == []


@pytest.mark.parametrize(
    ("given", "changes", "said"),
    [
        ({"alfwrapper.alow": "any"}, {}, "write it like alfwrapper.allow"),
        ({"alfwraper.allow": "any"}, {}, "write it like alfwrapper.allow"),
        ({"Alfwrapper_allow": "any"}, {}, "write it like alfwrapper.allow"),
        ({"alfwrapper.allow.80": "any"}, {}, "write it like alfwrapper.80.allow"),
        ({"alfwrapper.allow": " "}, {}, "the value is empty"),
        ({"alfwrapper.allow": "10.0.0.0/33"}, {}, "label alfwrapper.allow: Allow=10.0.0.0/33"),
        ({"alfwrapper.allow": "any\n[X-Alfwrapper]\nFilter=/tmp/x.c"}, {}, "label alfwrapper.allow"),
        ({"alfwrapper.99999.allow": "any"}, {}, "label alfwrapper.99999.allow"),
        ({"alfwrapper.allow-file": "/etc/shadow"}, {}, "cannot name a file"),
        ({"alfwrapper.filter": "x.c"}, {}, "cannot name a file"),
        ({"alfwrapper.rules": "/etc/shadow"}, {}, "no such rule"),
        ({"alfwrapper.allow": "@../../shadow"}, {}, "a set's name"),
        ({"alfwrapper.interface": "eth0"}, {}, "cannot see the host's interfaces"),
        ({"alfwrapper.8080.allow": "any"}, {}, "write 80 in place of 8080"),
        (FRIENDS, {"network": FORWARDED}, "hides its clients' addresses"),
        (FRIENDS, {"network": SHARED}, "a network of its own"),
        (FRIENDS, {"obstacle": "it has no systemd scope"}, "cannot be enforced"),
    ],
)
def test_rules_that_are_bad_or_cannot_be_enforced_are_refused(given, changes, said):
    with pytest.raises(Error) as raised:
        passes(WIKI._replace(labels=labels.ours({**given, "maintainer": "x"}), **changes), FRIEND, 80)
    assert said in str(raised.value)


def test_a_knock_for_a_renumbered_udp_port_is_refused():
    rules = [Setting("KnockKeyFile", "/etc/a.key", "", "/")]
    assert Source(WIKI._replace(ports=(Published("::", UDP + 53, UDP + 53),)), False).settings(rules)
    with pytest.raises(Error, match="under its own number"):
        Source(WIKI._replace(ports=(Published("::", UDP + 5353, UDP + 53),)), False).settings(rules)


def test_a_later_version_of_a_filters_note_is_refused():
    text = Source(WIKI, False).to_json()
    assert Source.from_json(text) == Source(WIKI, False)
    with pytest.raises(Error, match="a later alfwrapper"):
        Source.from_json(text.replace('"version": 1', '"version": 2'))


def test_a_runtime_that_does_not_answer_is_given_up_on(tmp_path):
    with socket.socket(socket.AF_UNIX) as stuck:
        stuck.bind(path := str(tmp_path / "docker.sock"))
        stuck.listen()
        docker = Docker(path)
        docker.timeout = 0.1
        with pytest.raises(Error, match="does not answer"):
            docker.identifiers()


def test_audit_lists_a_listener_that_is_reached_by_a_route(rig):
    def state():
        listeners = json.loads(rig.lab.run("audit", "--json").stdout)["listeners"]
        return next(each["state"] for each in listeners if each["address"] == f"tcp:{INSIDE}:80")

    assert state() == "open"
    rig.put(labels=FRIENDS)
    assert state() == "filtered"


def test_rules_under_the_name_of_a_compose_service_are_a_finding():
    (problem,) = misnamed(["machine", "container:db", "container:later"], ["shop-db-1", "shop-web-1"])
    assert "do not hold for shop-db-1" in problem
    assert not list(misnamed(["container:db"], ["db", "shop-db-1"]))
