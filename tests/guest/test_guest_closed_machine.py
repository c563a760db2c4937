"""`protect --machine` on a server with sshd and nginx. The tests are the steps of one story, and share one reboot."""

import json

import pytest
from guest_scene import INSIDE, NETWORK, PYTHON, SERVER

pytestmark = pytest.mark.only_on("debian12")  # The guide closes a Debian 13.

SERVER6, CLIENT, CLIENT6 = "2001:db8::1", "192.0.2.10", "2001:db8::10"
STRAY, BY_HAND, USERS, EARLY = 7001, 7002, 7003, 7004
LOG, UNIT, RULES = "/var/tmp/clients.log", "alfwrapper-machine.service", "/etc/alfwrapper/machine.rules"
LISTEN = f"{PYTHON} {INSIDE}/open_ports.py {LOG}"
SCAN = f"ip netns exec far {PYTHON} {INSIDE}/scan.py"
BOTH_FAMILIES = f"""
    {NETWORK}
    ip address add {SERVER6}/64 dev near nodad
    ip -n far address add {CLIENT}/24 dev far
    ip -n far address add {CLIENT6}/64 dev far nodad
"""
LEASE_SCRIPT = """
    #!/bin/sh
    [ "$reason" != BOUND ] || ip address add "$new_ip_address/24" dev "$interface"
    echo "$reason" >>/run/leases.log
"""
# dnsmasq gives no lease under two minutes, so the DHCPv6 client renews after one.
DHCP_SERVER = (
    "ip netns exec far dnsmasq --keep-in-foreground --port=0 --leasefile-ro --no-ping --dhcp-option=option:T1,20"
    " --dhcp-range=192.0.2.100,192.0.2.110,2m --dhcp-range=2001:db8::100,2001:db8::110,64,2m"
)
TUNNEL = f"""
    cd /run; umask 077; wg genkey >near.key; wg genkey >far.key
    ip link add wg0 type wireguard; ip -n far link add wg0 type wireguard
    wg set wg0 private-key near.key listen-port 51820 peer $(wg pubkey <far.key) allowed-ips 10.9.0.2
    ip address add 10.9.0.1/24 dev wg0; ip link set wg0 up
    ip -n far address add 10.9.0.2/24 dev wg0; ip -n far link set wg0 up
    ip netns exec far wg set wg0 private-key far.key peer $(wg pubkey <near.key) allowed-ips 10.9.0.1 \
        endpoint {SERVER}:51820
"""


def scan(scene, *ports, hosts=(SERVER, SERVER6)):
    """What answers. All of the hosts must agree."""
    lines = scene.output(f"{SCAN} 1 1 {','.join(hosts)} {' '.join(map(str, ports))}").splitlines()[:-1]
    found = [{line.split()[1] for line in lines if line.split()[0] == host} for host in hosts]
    assert all(each == found[0] for each in found), lines
    return found[0]


def audit(scene):
    return json.loads(scene.run("alfwrapper audit --json", check=False).stdout)


def over_ssh(scene, command):
    return scene.run(f"ip netns exec far ssh {SERVER} {command}", check=False)


def in_background(scene, name, command):
    scene.stop_afterwards(name)
    scene.run(f"systemd-run --quiet --unit {name} {command}")


@pytest.fixture(scope="module")
def server(shared_scene):
    scene = shared_scene
    scene.stop_afterwards("nginx.service")
    scene.afterwards(f"ip link delete wg0; ip link delete near; ip netns delete far; rm -f {LOG} /var/tmp/scan.log")
    scene.afterwards("alfwrapper protect --undo --all")
    scene.unit("stray.service", f"[Service]\nExecStart={LISTEN} {STRAY}\n")
    scene.run(f"{BOTH_FAMILIES}\n{TUNNEL}\ninstall -m 666 /dev/null {LOG}")
    scene.start("ssh.service nginx.service stray.service")
    scene.await_listener(STRAY)
    return scene


def test_it_refuses_to_lock_out_sshd_and_changes_nothing(server):
    done = over_ssh(server, "alfwrapper protect --machine")
    assert done.returncode == 2 and f"alfwrapper protect ssh.service --allow {CLIENT}" in done.stderr
    server.run(f"test ! -e {RULES}")
    assert scan(server, 22, 80, STRAY) == {"tcp:22", "tcp:80", f"tcp:{STRAY}", f"udp:{STRAY}"}
    assert scan(server, 80, hosts=["10.9.0.1"]) == {"tcp:80"}


def test_unconfirmed_trial_comes_back_by_itself_and_names_what_it_closes(server):
    server.run(f"alfwrapper protect ssh.service --allow {CLIENT},{CLIENT6}")
    server.run("alfwrapper protect nginx.service --allow any")
    said = server.output("alfwrapper protect --machine --try 8s")
    assert scan(server, 80, STRAY) == {"tcp:80"}
    assert "alfwrapper protect stray.service --allow any" in said and "nginx" not in said.partition("is filtered")[0]
    assert "a tunnel in the kernel" in said and "--machine --add --port 51820:udp --allow any" in said
    server.await_trials()
    assert scan(server, STRAY) == {f"tcp:{STRAY}", f"udp:{STRAY}"}
    server.run(f"test ! -e {RULES}; ! systemctl is-enabled {UNIT}")


def test_scan_reaches_exactly_the_protected_services_and_agrees_with_audit(server):
    assert over_ssh(server, "alfwrapper protect --machine --try 10min").returncode == 0
    assert over_ssh(server, "alfwrapper protect --confirm --machine").returncode == 0
    server.file("/usr/local/sbin/lease", LEASE_SCRIPT, 0o755)
    in_background(server, "dhcp-server.service", DHCP_SERVER)
    for family in (4, 6):
        files = f"-sf /usr/local/sbin/lease -lf /run/{family}.leases -pf /run/{family}.pid"
        in_background(server, f"dhcp{family}.service", f"dhclient -d -{family} {files} near")

    result = audit(server)
    states = {each["address"]: each["state"] for each in result["listeners"]}
    ports = {int(address.rpartition(":")[2]) for address in states}
    filtered = {f"{address[:3]}:{address.rpartition(':')[2]}" for address in states if states[address] == "filtered"}
    assert scan(server, *ports) == filtered == {"tcp:22", "tcp:80"}
    assert states[f"udp:[::]:{STRAY}"] == states["udp:0.0.0.0:51820"] == "closed" and result["findings"] == 0, result


def test_tunnel_in_the_kernel_opens_by_port(server):
    assert scan(server, 80, hosts=["10.9.0.1"]) == set()
    server.run(f"alfwrapper protect --machine --add --port 51820:udp --allow {CLIENT}")
    assert scan(server, 80, STRAY, hosts=["10.9.0.1"]) == {"tcp:80"}


def test_listeners_of_root_and_of_users_and_one_on_a_stopped_services_port_are_closed(server):
    server.broker()
    server.afterwards("kill $(cat /run/by-hand.pid /home/alice/own.pid)")
    server.run(f"systemctl stop nginx; {LISTEN} {BY_HAND} 80 &>/dev/null & echo $! >/run/by-hand.pid")
    own = f"alfwrapper run --listen {USERS} --allow any -- {PYTHON} {INSIDE}/greeter.py"
    server.as_alice(f"{own} &>/dev/null & echo $! >own.pid")
    for port in (80, USERS):
        server.await_listener(port)
        server.run(f": </dev/tcp/127.0.0.1/{port}")
    assert scan(server, 22, 80, BY_HAND, USERS) == {"tcp:22"}
    server.run("kill $(cat /run/by-hand.pid); systemctl start nginx")
    assert scan(server, 80) == {"tcp:80"}


def test_neither_sshds_rules_nor_the_package_can_be_removed(server):
    refused = server.run("alfwrapper protect --undo ssh.service", check=False)
    assert refused.returncode == 2 and "the machine would then close port 22:tcp" in refused.stderr
    assert UNIT in server.run("python3 -I -m alfwrapper.packaging.removal", check=False).stderr


def test_dhcp_clients_renew_their_leases(server):
    server.run("until grep -qx RENEW /run/leases.log && grep -qx RENEW6 /run/leases.log; do sleep 1; done", timeout=200)
    assert not {"REBIND", "REBIND6", "EXPIRE", "EXPIRE6"} & set(server.output("cat /run/leases.log").split())


def test_denied_client_gets_nothing_through_a_reexec_an_upgrade_and_a_reboot_with_broken_rules(server):
    """The listener starts before everything else, and the client as soon as there is a network."""
    early = "[Unit]\nDefaultDependencies=no\n{}\n[Service]\n{}\n[Install]\nWantedBy=sysinit.target\n"
    loop = f"ExecStart={SCAN} 4000 0.2 {SERVER},{SERVER6} {EARLY} 80\nStandardOutput=append:/var/tmp/scan.log"
    server.file("/usr/local/sbin/make-network", BOTH_FAMILIES)
    server.unit("early.service", early.format("", f"ExecStart={LISTEN} {EARLY}"))
    server.unit(
        "loop.service",
        early.format("After=network-pre.target", f"ExecStartPre=-sh /usr/local/sbin/make-network\n{loop}"),
    )
    server.afterwards("systemctl disable early.service loop.service")
    server.run(f": >{LOG}; systemctl enable --now early.service loop.service")
    server.file("/usr/local/sbin/py3clean", "#!/bin/sh\n", 0o755)  # Compiling the same files again would take long.
    server.run("alfwrapper deny machine 198.51.100.7; systemctl daemon-reexec; dpkg --install /root/alfwrapper.deb")
    server.run(f"echo Alow=any >>{RULES}")
    server.guest.reboot()

    server.run(": >>/var/tmp/scan.log; grep -q tcp:80 /var/tmp/scan.log; echo rebooted >>/var/tmp/scan.log")
    server.run(f"systemctl start nginx ssh; : </dev/tcp/127.0.0.1/{EARLY}")
    assert scan(server, 22, 80, EARLY) == {"tcp:22", "tcp:80"}
    before, _, after = server.output("systemctl stop loop.service; cat /var/tmp/scan.log").partition("rebooted")
    assert "tcp:80" in after and f":{EARLY}" not in before + after
    assert server.output(f"cat {LOG}") == "127.0.0.1"
    status = server.status()["machine"]
    assert [each["prefix"] for each in status["live"]] == ["198.51.100.7"] and status["keeper_pid"]
    assert status["rules"] == [f"[51820:udp] Allow={CLIENT}"] and "last in force" in status["problems"][0]


def test_audit_reports_a_filter_that_the_kernels_option_or_a_failure_has_kept_off(server):
    def problem():
        return next(each["problem"] for each in audit(server)["units"] if each["unit"] == UNIT)

    server.run(f"sed -i /Alow/d {RULES}; alfwrapper detach machine; echo alfwrapper.machine=off >/run/cmdline")
    server.afterwards("umount /proc/cmdline")
    server.run(f"mount --bind /run/cmdline /proc/cmdline; systemctl restart {UNIT}")
    assert "alfwrapper.machine=off" in problem() and f"tcp:{EARLY}" in scan(server, EARLY)
    server.run("umount /proc/cmdline")

    server.file(f"/run/systemd/system/{UNIT}.d/fail.conf", "[Service]\nCapabilityBoundingSet=\n")
    server.run(f"systemctl daemon-reload; ! systemctl restart {UNIT}")
    assert "could not be loaded" in problem()
    server.run("alfwrapper attach --machine")
    assert scan(server, 80, EARLY) == {"tcp:80"}


def test_undo_opens_the_machine_again(server):
    server.run("alfwrapper protect --undo --machine")
    assert f"tcp:{EARLY}" in scan(server, EARLY)
    assert server.output(f"ls {RULES} /sys/fs/bpf/alfwrapper* /etc/systemd/system/*.wants/{UNIT} || true") == ""
