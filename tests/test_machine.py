"""The machine's filter, on a leaf cgroup. tests/guest/test_guest_closed_machine.py has it on the root cgroup."""

import json
import os
import signal
import socket

import pytest
from lab import NOBODY, as_user, eventually, inside, served, sh
from machine_lab import OTHER4, OTHER6, V4, V6, MachineLab

from alfwrapper.enforce import openings
from alfwrapper.report import closing
from alfwrapper.systemd.origin import Origin

FRIEND = "10.1.0.2 fd01::2"
OTHERS = (OTHER4, OTHER6)


@pytest.fixture
def machine(lab):
    return MachineLab(lab)


def test_every_port_is_closed_at_once_but_for_loopback_and_the_ports_that_rules_open(machine):
    early = machine.agent().listen(80, 2049)
    assert machine.reached(80, 2049) == [80, 2049]
    machine.close(f"[X-Alfwrapper 2049]\nAllow={FRIEND}")
    early.listen(81)
    assert machine.reached(80, 81, 2049) == [2049]
    assert machine.reached(2049, routes=OTHERS) == []
    assert all(served(source, 80, udp) for source in ("127.0.0.1", "::1") for udp in (False, True))
    assert served("10.1.0.1", 80, to="10.1.0.1")
    with machine.far.entered(), pytest.raises(ConnectionRefusedError):  # As traceroute needs.
        served(V4[0], 33434, True, V4[1])
    states = machine.audit()
    assert (states["tcp:[::]:80"], states["udp:[::]:81"], states["tcp:[::]:2049"]) == ("closed", "closed", "filtered")
    machine.ok("detach", "machine")
    assert machine.reached(80, 81) == [80, 81] and not os.listdir("/sys/fs/bpf").count("alfwrapper-machine")


def test_ports_open_by_program_for_roots_enforced_incoming_rules_alone(machine):
    def protect(name, port, *rules):
        machine.agent(f"{name}/worker").listen(port, port + 1)
        machine.ok("attach", "--cgroup", machine.root / name, *rules)

    protect("earlier", 100, "--allow", FRIEND)
    machine.close()
    protect("later", 200, "--allow", "any")
    protect("one-port", 300, "--port", "300", "--allow", "any")
    protect("dry", 400, "--allow", FRIEND, "--dry-run")
    protect("outgoing", 500, "--connect-allow", "any")
    machine.lab.serve("--allow", "any", name="sockets", port=600, **machine.how)
    machine.lab.serve("--allow", FRIEND, name="users", port=7000, user=NOBODY, caps=["bpf"], **machine.how)
    assert machine.reached(100, 101, 200, 300, 301, 600) == [100, 101, 200, 300, 600]
    assert machine.reached(100, 200, routes=OTHERS) == [200]
    assert not any(machine.reaches(port) for port in (400, 500, 7000))
    states = machine.audit()
    ports = (100, 200, 300, 600, 301, 400, 500, 7000)
    assert [states[f"tcp:[::]:{port}"] for port in ports] == ["filtered"] * 4 + ["closed"] * 4

    machine.ok("attach", "--cgroup", machine.root / "later", "--allow", FRIEND, "--dry-run", "--force")
    machine.ok("attach", "--cgroup", machine.root / "dry", "--allow", FRIEND)
    machine.ok("detach", "earlier")
    assert [port for port in (100, 200, 400) if machine.reaches(port)] == [400]


def test_rules_that_only_deny_or_limit_do_not_open_a_closed_port_in_silence(machine):
    machine.agent("cache").listen(6379)
    machine.close()
    attach = ("attach", "--cgroup", machine.root / "cache")
    for rules in (("--deny", OTHER4[0]), ("--rate", "9/s"), ("--port", "6379", "--deny", OTHER4[0])):
        assert "take the place of the machine's" in machine.fails(*attach, *rules)
    machine.ok(*attach, "--connect-allow", "any")
    assert "take the place of the machine's" in machine.fails(*attach, "--connect-allow", "any", "--deny", OTHER4[0])
    assert machine.reached(6379) == []
    machine.ok(*attach, "--allow", "any", "--deny", OTHER4[0])
    assert machine.reached(6379) == [6379] and not machine.reaches(6379, OTHER4)


def test_rules_that_do_less_than_they_seem_to_get_a_warning(machine):
    for name, port, rules in (("web", 80, ("--allow", "any", "--deny", OTHER4[0])), ("cache", 81, ("--rate", "9/s"))):
        machine.agent(name).listen(port)
        machine.ok("attach", "--cgroup", machine.root / name, *rules)
    given = Origin([("Deny", V4[0])]).settings() + Origin([("--port", "80:tcp,82"), ("Allow", V4[0])]).settings()
    port, deny, unsaid = closing.surprises(given, openings.planned())
    assert "on 80:tcp has rules" in port and "deny machine" in deny and unsaid.startswith("cache stays open")


def test_another_program_on_a_protected_services_port_stays_closed(machine):
    machine.close()
    service = machine.agent("web").listen(80)
    machine.ok("attach", "--cgroup", machine.root / "web", "--allow", "any")
    assert machine.reached(80) == [80]
    service.process.kill()
    service.process.wait()
    machine.agent().listen(80)
    assert machine.reached(80) == []


@pytest.mark.parametrize(("unit", "expected"), [("ssh.service", [22]), ("cron.service", [])])
def test_what_a_login_or_a_job_leaves_in_a_protected_unit_stays_closed(machine, unit, expected):
    machine.close()
    folder = machine.cgroup(unit)
    machine.agent(unit).listen(22)
    machine.agent(unit, as_user(NOBODY)).listen(8022)
    script = (
        "import sys; from alfwrapper.control.new_rules import *; from alfwrapper.enforce.targets.cgroup import *\n"
        "from alfwrapper.systemd.origin import Origin; origin = Origin([('Allow', 'any')])\n"
        "set_rules(Job(origin.read(), origin, sys.argv[2]), [Cgroup(sys.argv[1], Name('it'))], Caution.TYPED)"
    )
    assert machine.lab.popen([*inside(machine.shell), "/usr/bin/python3", "-c", script, folder, unit]).wait() == 0
    assert machine.reached(22, 8022) == expected


def test_ban_holds_on_every_port_but_trust_wins(machine):
    machine.agent().listen(2049)
    machine.close("Trust=fd01::3\n[X-Alfwrapper 2049]\nAllow=any")
    for name, port, trust in (("web", 80, ()), ("login", 22, ("--trust", "10.1.0.2"))):
        machine.agent(name).listen(port)
        machine.ok("attach", "--cgroup", machine.root / name, "--allow", "any", *trust)
    machine.ok("deny", "machine", "10.1.0.2", "fd01::3")
    assert "bans or allows that are not rules" in machine.ok("show", "machine")
    assert machine.reached(22, 80, 2049, routes=[V4]) == [22]
    assert machine.reached(22, 80, 2049, routes=[OTHER6]) == [22, 80]
    assert machine.reached(22, 80, 2049, routes=[V6, OTHER4]) == [22, 80, 2049]
    verdicts = [machine.lab.run("explain", "10.1.0.2", "--name", "machine", "--port", port) for port in (22, 80)]
    assert [each.returncode for each in verdicts] == [0, 1], verdicts
    machine.ok("forget", "machine", "10.1.0.2")
    assert machine.reached(22, 80, 2049, routes=[V4]) == [22, 80, 2049]


def test_own_connections_replies_leases_and_answers_to_a_broadcast_pass(machine):
    program = machine.agent()
    program("old = socket.socket(type=socket.SOCK_DGRAM); old.bind(('', 123))")
    machine.close()
    time_server, stranger = machine.far_socket(port=123), machine.far_socket(OTHER4[0], 123)
    program("old.sendto(b'?', ('10.1.0.2', 123))")
    asker = time_server.recvfrom(9)[1]
    stranger.sendto(b"unasked", asker)
    time_server.sendto(b"time", asker)
    assert program("result = heard(old)") == "time"

    with machine.far.entered(), socket.create_server((V4[0], 443)):
        program("socket.create_connection(('10.1.0.2', 443), 5)")

    neighbour = machine.far_socket("0.0.0.0", 137)
    program("new = socket.socket(type=socket.SOCK_DGRAM); new.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)")
    program("new.sendto(b'?', ('10.1.0.255', 137))")
    neighbour.sendto(b"here", neighbour.recvfrom(9)[1])
    assert program("result = heard(new)") == "here"

    program("lease = socket.socket(type=socket.SOCK_DGRAM); lease.bind(('', 68))")
    for port in (66, 67):
        machine.far_socket(port=port).sendto(b"%d" % port, (V4[1], 68))
    assert program("result = heard(lease)") == "67"


def test_other_namespaces_are_left_alone_and_their_requests_open_nothing_here(machine):
    here = machine.agent()
    here("sock = socket.socket(type=socket.SOCK_DGRAM); sock.bind(('', 5000))")
    machine.close(f"[X-Alfwrapper 5000]\nAllow={OTHER4[0]}")
    with machine.far.entered():
        there = machine.agent("container").listen(80)
    assert all(served(V4[1], 80, udp, V4[0]) for udp in (False, True))
    server = machine.far_socket(port=53)
    there("sock = socket.socket(type=socket.SOCK_DGRAM); sock.bind(('', 5000)); sock.sendto(b'?', ('10.1.0.2', 53))")
    server.sendto(b"forged", (V4[1], 5000))
    machine.far_socket(OTHER4[0]).sendto(b"allowed", (V4[1], 5000))
    assert here("result = heard(sock)") == "allowed"


def tunnel(machine, number, port):
    """VXLAN to the neighbour, which is 10.N.0.2 inside it. Its socket belongs to the cgroup that sets it up."""
    script = "ip link add vx{0} type vxlan id {0} remote {2} dstport {1}; ip addr add 10.{0}.0.{3}/24 dev vx{0}; "
    script += "ip link set vx{0} up"
    assert machine.lab.popen([*inside(machine.shell), "sh", "-ec", script.format(number, port, V4[0], 1)]).wait() == 0
    with machine.far.entered():
        sh(script.format(number, port, V4[1], 2))
    return f"10.{number}.0.2", f"10.{number}.0.1"


def test_kernels_tunnels_are_closed_whenever_they_come_up_and_open_by_port(machine):
    machine.agent().listen(80)
    earlier, inner = tunnel(machine, 7, 4789), "[X-Alfwrapper 80]\nAllow=any\n"
    assert machine.reaches(80, earlier)
    machine.close(inner)
    later = tunnel(machine, 8, 4790)
    assert not machine.reaches(80, earlier) and not machine.reaches(80, later)
    assert machine.audit()["udp:0.0.0.0:4790"] == "closed"
    machine.reload(f"{inner}[X-Alfwrapper 4789:udp]\nAllow={V4[0]}")
    with machine.far.entered():  # Or its unanswered ARP requests from above could run out during the next connection.
        sh("ip neighbour flush dev vx7; ip neighbour flush dev vx8")
    assert machine.answers(80, earlier) and not machine.reaches(80, later)

    sh("ip link delete vx8")  # A program that gets the port next is judged as any other.
    machine.agent("next").listen(4790)
    machine.ok("attach", "--cgroup", machine.root / "next", "--allow", "any")
    eventually(lambda: machine.lab.run("status", "machine").returncode == 0 and answers_or_refuses(machine, 4790))


def test_tunnel_that_carries_the_ssh_connection_is_not_cut(machine):
    machine.agent().listen(22)
    route, ssh = tunnel(machine, 7, 4789), "[X-Alfwrapper 22]\nAllow=any\n"
    session = {"env": {"SSH_CONNECTION": f"{route[0]} 50000 {route[1]} 22"}}
    machine.write(ssh)
    assert "--port 4789:udp --allow any" in machine.attach("TYPED", **session)[0]
    machine.write(f"{ssh}[X-Alfwrapper 4789:udp]\nAllow=any")
    assert machine.attach("TYPED", **session)[1] == 0 and machine.answers(22, route)


def test_vpn_program_that_carries_the_ssh_connection_is_not_cut(machine):
    vpn = machine.agent("vpn")
    vpn("import fcntl, struct; tun = open('/dev/net/tun', 'r+b', 0)")
    vpn("fcntl.ioctl(tun, 0x400454CA, struct.pack('16sH22x', b'vpn0', 1))")  # TUNSETIFF
    vpn("listen(1194, True)")
    sh("ip address add 10.8.0.1/24 dev vpn0; ip link set vpn0 up")
    session = {"env": {"SSH_CONNECTION": "10.8.0.2 50000 10.8.0.1 22"}}
    machine.write("[X-Alfwrapper 22]\nAllow=any")
    assert "--port 1194:udp" in machine.attach("TYPED", **session)[0]
    machine.ok("attach", "--cgroup", machine.root / "vpn", "--allow", "any")
    assert machine.attach("TYPED", **session)[1] == 0
    assert "port 1194:udp" in machine.fails("detach", "vpn", **session) and machine.reaches(1194, udp=True)


def answers_or_refuses(machine, port):
    try:
        return machine.answers(port, udp=True)
    except ConnectionRefusedError:
        return False


def test_guests_of_a_local_bridge_reach_dns_until_it_has_a_physical_port(machine):
    machine.agent().listen(53, 80)
    machine.close()
    sh("ip link add br0 type bridge; ip addr flush dev veth0; ip link set veth0 master br0")
    sh("ip addr add 10.1.0.1/24 dev br0; ip link set br0 up")
    eventually(lambda: machine.answers(53, udp=True, wait=0.3))
    assert machine.reached(53, 80, routes=[V4]) == [53]
    sh("ip link add uplink type veth peer switch; ip link set uplink master br0")
    eventually(lambda: not machine.reaches(53, udp=True))
    assert not machine.reaches(53)


def test_dns_for_the_guests_of_a_local_bridge_is_not_listed_as_closing(machine):
    sh("ip link add br0 up type bridge; ip link set veth0 master br0; ip addr add 10.7.0.1/24 dev br0")
    for address in (("10.7.0.1", 53), ("10.7.0.1", 80), (V4[1], 53)):
        machine.lab.enter_context(socket.create_server(address))
    listed = " ".join(closing.listing(Origin([("Deny", "any")]).read(), openings.planned()))
    assert "tcp:10.7.0.1:80" in listed and f"tcp:{V4[1]}:53" in listed and "10.7.0.1:53" not in listed


def test_discovery_admits_the_local_link_only_when_it_is_asked_for(machine):
    program = machine.agent()
    program("sock = socket.socket(type=socket.SOCK_DGRAM); sock.bind(('', 5353))")
    program("sock.setsockopt(0, socket.IP_ADD_MEMBERSHIP, bytes([224, 0, 0, 251, 10, 1, 0, 1]))")
    machine.close(f"Allow={OTHER4[0]}")
    sender, friend = machine.far_socket(), machine.far_socket(OTHER4[0])
    sender.sendto(b"before", ("224.0.0.251", 5353))
    friend.sendto(b"allowed", (V4[1], 5353))
    assert program("result = heard(sock)") == "allowed"
    machine.reload(f"Allow={OTHER4[0]}\nDiscovery=yes")
    sender.sendto(b"may be routed", (V4[1], 5353))
    sender.sendto(b"after", ("224.0.0.251", 5353))
    assert program("result = heard(sock)") == "after"
    assert "protect --machine" in machine.fails("check", "--allow", "any", "--discovery")


def test_signed_knocks_in_datagrams_reach_the_machine_and_a_protected_service(machine):
    key = machine.lab.key()
    machine.agent("login").listen(22)("pass")
    tcp_only = machine.agent("admin")
    tcp_only("listen(2222)")
    machine.agent()("listen(8080)")
    machine.ok("attach", "--cgroup", machine.root / "admin", "--knock-key", key)
    machine.close(f"KnockKeyFile={key}")
    for port in (2222, 8080):
        assert not machine.reaches(port)
        with machine.far.entered():
            machine.lab.ok("knock", V4[1], port, "--key", key, "--udp")
        assert machine.reaches(port)


def test_sequence_rate_and_interface_rules_hold(machine):
    machine.agent().listen(80, 81, 82)
    machine.close(
        "[X-Alfwrapper 80]\nKnock=7000,9000,8000\n[X-Alfwrapper 81]\nAllow=any\nRate=1/h\n"
        "[X-Alfwrapper 82]\nAllow=any\nInterface=veth0"
    )
    assert [machine.reaches(port) for port in (80, 81, 81, 82)] == [False, True, False, True]
    for port in (7000, 9000, 8000):
        with pytest.raises(ConnectionRefusedError):
            machine.answers(port)
    assert machine.reaches(80)
    second = machine.lab.neighbour("veth1", 2)
    machine.far = second
    assert not machine.reaches(82, ("10.2.0.2", "10.2.0.1"))


def test_dry_run_drops_nothing_and_names_the_commands_that_would_allow_it(machine):
    machine.agent("system.slice/db.service").listen(5432)
    machine.agent().listen(80, 81)
    machine.close(f"DryRun=yes\n[X-Alfwrapper 81]\nAllow={OTHER4[0]}")
    assert all(machine.answers(port) for port in (5432, 80, 81)) and machine.answers(81, OTHER4)
    assert machine.answers(5432, V6)
    rows = {each["port"]: each for each in machine.lab.status("machine")["would_drop"]}
    assert (rows[5432]["unit"], rows[5432]["sources"]) == ("db.service", [V4[0], V6[0]])
    assert rows[5432]["command"] == f"alfwrapper protect db.service --allow '{V4[0]} {V6[0]} localhost'"
    assert rows[81]["command"] == f"alfwrapper protect --machine --add --port 81:tcp --allow {V4[0]}"
    assert rows[80]["command"] in machine.ok("status", "machine")
    assert machine.audit()["tcp:[::]:80"] == "dry run"


def test_rules_that_the_machine_cannot_take_and_unsaid_openings_change_nothing(machine):
    machine.agent().listen(80)
    machine.close(f"Allow={FRIEND}")
    for rules, cause in (
        ("ConnectAllow=any", "put this one on a service"),
        (f"Allow={FRIEND}\nDryRun=yes", "dry run would stop enforcing"),
        ("# Format 2", "a later alfwrapper wrote this"),
    ):
        machine.write(rules)
        assert cause in machine.fails("reload", "machine")
    machine.lab.write("machine.rules", "")
    assert "the file is empty" in machine.fails("reload", "machine")
    assert machine.reached(80) == [80] and machine.reached(80, routes=OTHERS) == []
    machine.reload("Deny=192.0.2.1")
    assert machine.reached(80) == []


def test_no_command_cuts_off_the_ssh_connection_that_it_runs_from(machine):
    session = {"env": {"SSH_CONNECTION": f"{V4[0]} 50000 {V4[1]} 22"}}
    machine.agent("login").listen(22)
    machine.ok("attach", "--cgroup", machine.root / "login", "--allow", "any")
    machine.close()
    machine.ok("deny", "machine", OTHER4[0], **session)
    machine.reload("Allow=192.0.2.1")
    machine.ok("reload", "machine", **session)
    assert "lock out" in machine.fails("deny", "machine", V4[0], **session)
    assert "lock out" in machine.fails("detach", "login", **session)
    other_port = ("attach", "--cgroup", machine.root / "login", "--port", "2222", "--allow", "any")
    assert "lock out" in machine.fails(*other_port, **session)
    assert machine.reaches(22)
    machine.reload(f"[X-Alfwrapper 22]\nAllow={V4[0]}")
    machine.ok("detach", "login", **session)
    machine.write("")
    assert "lock out" in machine.fails("reload", "machine", **session)
    assert machine.reaches(22)


def test_lists_are_reloaded_from_the_sandbox_of_the_units_that_update_them(machine):
    machine.agent().listen(80)
    friends = machine.lab.write("friends.txt", OTHER4[0])
    machine.close(f"AllowFile={friends}")
    sh("mount -o remount,bind,ro /sys/fs/bpf")
    assert not machine.reaches(80)
    machine.lab.write("friends.txt", V4[0])
    machine.ok("reload", "machine")
    assert machine.reaches(80)


def test_lost_keeper_and_lost_pin_are_reported_and_a_reload_mends_both(machine):
    machine.close()
    os.kill(machine.lab.status("machine")["keeper_pid"], signal.SIGKILL)
    os.unlink("/sys/fs/bpf/alfwrapper-machine")
    assert eventually(lambda: len(found := machine.lab.status("machine")["problems"]) == 2 and found)
    machine.ok("reload", "machine")
    assert json.loads(machine.ok("status", "--json"))["filters"][0]["problems"] == []


@pytest.mark.parametrize("damage", ["Alow=any", "[X-Alfwrapper 80]\nAllow=10.1.0.0/33", "DryRun=yes", None])
def test_boot_with_broken_or_deleted_rules_gets_those_that_were_last_in_force(machine, damage):
    machine.agent().listen(80, 81)
    machine.close(f"[X-Alfwrapper 80]\nAllow={FRIEND}")
    machine.ok("detach", "machine")
    os.unlink(machine.write(damage)) if damage is None else machine.write(damage)
    said, status = machine.attach("STARTING")
    assert status == 0 and "last in force" in said
    assert machine.reached(80, 81) == [80] and machine.reached(80, routes=OTHERS) == []


def test_first_boot_with_broken_rules_is_closed(machine):
    machine.agent().listen(80)
    machine.agent("web").listen(443)
    machine.ok("attach", "--cgroup", machine.root / "web", "--allow", "any")
    machine.write("Alow=any")
    assert machine.attach("STARTING")[1] == 0
    assert machine.reached(80, 443) == [443]
    assert any("started with no rules" in each for each in machine.lab.status("machine")["problems"])


def test_sshds_next_login_is_not_cut_off_from_a_console_either(machine):
    machine.agent("ssh.service").listen(22)
    machine.write("")
    said, status = machine.attach("TYPED")
    assert status and "alfwrapper protect ssh.service --allow any" in said and machine.reaches(22)
    machine.close(f"[X-Alfwrapper 22]\nAllow={FRIEND}")
    machine.write("")
    assert "lock out every SSH login on port 22" in machine.fails("reload", "machine")
    machine.ok("attach", "--cgroup", machine.root / "ssh.service", "--allow", FRIEND, "--name", "ssh")
    machine.ok("reload", "machine")
    assert "--machine --add --port 22:tcp" in machine.fails("detach", "ssh")
    assert machine.reaches(22)
    machine.ok("detach", "ssh", "--force")
    assert not machine.reaches(22)
