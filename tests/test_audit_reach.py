"""Ports that other machines reach although no ordinary listener shows it. `audit` must not call them fine."""

import json
import socket
import subprocess

import pytest
from lab import PYTHON, as_user, connect, dropped, inside, served, sh
from test_audit import audit, program, states


def rows(lab):
    return {each["address"]: (each["state"], each["note"]) for each in audit(lab)["listeners"]}


def test_udp_server_on_a_high_port_is_open_and_clients_are_not(lab, etc):
    for family, host in [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")] * 100:
        lab.enter_context(socket.socket(family, socket.SOCK_DGRAM)).sendto(b"query", (host, 9))
    assert lab.ok("audit").endswith("no problem; 200 UDP sockets count as clients'\n")
    port = next(port for port in range(51820, 52100) if f":{port} " not in sh("ss -Hanu"))
    server = program(lab, f"udp,0.0.0.0,{port}")
    result = audit(lab)
    assert [(each["address"], each["pid"]) for each in result["listeners"] if each["state"] == "open"] == [
        (f"udp:0.0.0.0:{port}", server.pid)
    ]
    assert result["findings"] == 1
    lab.ok("attach", "--pid", server.pid, "--port", port, "--allow", "::1")
    lab.ok("audit")


def test_audit_says_when_it_cannot_tell_udp_servers_from_clients(lab, etc):
    program(lab, "udp,0.0.0.0,51820")
    hidden = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs x /sys/kernel/btf; exec "$@"', "sh"]
    done = lab.run("audit", before=hidden)
    assert done.returncode == 1 and "NOT CHECKED  UDP servers" in done.stdout


def test_tunnel_port_in_a_filtered_cgroup_is_open_until_it_is_declared_public(lab, etc):
    far, cgroup = lab.neighbour(), lab.cgroup()
    lab.ok("attach", "--cgroup", cgroup, "--name", "web", "--allow", "::1")
    tunnel = "ip link add vx type vxlan id 1 dstport 51820 remote 10.1.0.{}; ip addr add 10.9.0.{}/24 dev vx"
    subprocess.run([*inside(cgroup), "sh", "-ec", f"{tunnel.format(2, 1)}; ip link set vx up"], check=True)
    with socket.create_server(("10.9.0.1", 80)), far.entered():
        sh(f"{tunnel.format(1, 2)}; ip link set vx up")
        connect("10.9.0.2", 80, "10.9.0.1").close()  # The filter denies this neighbour, and never sees it.
    state, note = rows(lab)["udp:0.0.0.0:51820"]
    assert state == "open" and "tunnel" in note
    assert (lab.status()["addresses"], lab.status()["tunnels"]) == ([], ["udp:0.0.0.0:51820"])
    assert lab.ok("audit", "--public", "udp:0.0.0.0:51820").endswith("; 1 listener is public\n")
    assert lab.run("audit", "--public", "udp:0.0.0.0:5182").returncode == 1


def test_other_protocols_are_listed(lab, etc):
    for protocol in (89, socket.IPPROTO_ICMP):
        lab.enter_context(socket.socket(type=socket.SOCK_RAW, proto=protocol))
    lab.enter_context(socket.socket(socket.AF_INET6, socket.SOCK_RAW, 112)).bind(("::1", 0))
    multipath = lab.enter_context(socket.socket(proto=socket.IPPROTO_MPTCP))
    multipath.bind(("", 80))
    multipath.listen()
    assert states(lab) == {"raw:0.0.0.0:89": "open", "raw:[::1]:112": "loopback only", "tcp:0.0.0.0:80": "open"}
    assert all(each["pid"] for each in audit(lab)["listeners"])


NFT = "nft 'table inet t {{ chain in {{ type nat hook prerouting priority -100; {}; }}; }}'"
DOCKER = (
    "{0} -t nat -N DOCKER; {0} -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER;"
    "{0} -t nat -A DOCKER ! -i docker0 -p tcp --dport 8080 -j DNAT --to 10.2.0.2:4242"
)


@pytest.mark.parametrize(
    "rule",
    [
        NFT.format("tcp dport 8080 dnat ip to 10.2.0.2:4242"),
        DOCKER.format("iptables-nft"),
        DOCKER.format("iptables-legacy"),
    ],
)
def test_translated_port_is_open_until_the_listener_behind_it_is_filtered(lab, etc, rule):
    far, container = lab.neighbour(), lab.neighbour("veth1", 2)
    sh(f"echo 1 >/proc/sys/net/ipv4/ip_forward; {rule}")
    lab.serve("--allow", "::1", name="proxy", port=8080)
    with container.entered():
        sh("ip route add default via 10.2.0.1")
        process = program(lab, "tcp,0.0.0.0,4242")
    with far.entered():
        connect("10.1.0.2", 8080, "10.1.0.1").close()
    assert rows(lab)["tcp:*:8080"] == ("open", "translated to 10.2.0.2:4242")
    assert rows(lab)["tcp:10.2.0.3:4242"] == ("open", "in another network namespace") and audit(lab)["findings"] == 2
    process.kill()
    process.wait()
    with container.entered():
        lab.serve("--allow", "10.1.0.3")
    with far.entered():
        assert dropped("10.1.0.2", 8080, to="10.1.0.1") and served("10.1.0.3", 8080, to="10.1.0.1")
    assert rows(lab)["tcp:*:8080"][0] == "filtered" and audit(lab)["findings"] == 0


def test_each_form_of_translation_is_found_and_other_rules_are_not(lab, etc):
    lab.neighbour()
    rules = """
        table inet nat {
            chain to-dnat { tcp dport 1 dnat ip to 10.1.0.2; }
            chain mapped { udp dport { 2, 5-7 } dnat ip6 to [fd01::2]:53; }
            chain unused { tcp dport 90 dnat ip to 10.1.0.2; }
            map jumps { type inet_service : verdict; elements = { 2 : goto mapped }; }
            chain in {
                type nat hook prerouting priority -100
                jump to-dnat
                udp dport vmap @jumps
                ip daddr 127.0.0.1 tcp dport 10 dnat ip to 10.1.0.2
                ip daddr != 127.0.0.1 tcp dport 11 dnat ip to 127.0.0.1:80
                ip6 daddr fd01::1 tcp dport 12 dnat ip6 to fd01::2
                dnat ip to tcp dport map { 13 : 10.1.0.2 }
                tcp dport 91 redirect to :80 comment "no dnat to 10.1.0.2"
                tcp dport 92 dnat ip to 10.1.0.1:80
                ct status dnat accept
                ct status snat,dnat accept
            }
            chain proxy { type filter hook prerouting priority -150; tcp dport 14 tproxy to :3128; }
            chain out { type nat hook output priority -100; tcp dport 93 dnat ip to 10.1.0.2; }
        }
    """
    sh(f"nft -f {lab.write('nft', rules)}")
    sh("ip6tables-legacy -t nat -A PREROUTING -p udp -m multiport --dports 20,30:40 -j DNAT --to '[fd01::2]:53'")
    opened = ("tcp:*:1", "udp:*:2,5-7", "tcp:*:11", "tcp:[fd01::1]:12", "*:*:*", "tcp:*:14", "udp:*:20,30-40")
    assert states(lab) == {**dict.fromkeys(opened, "open"), "tcp:127.0.0.1:10": "loopback only"}


def test_missing_tool_or_privilege_is_a_finding(lab, etc):
    no_tools = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs x /usr/sbin; exec "$@"', "sh"]
    lab.ok("audit", before=no_tools)
    sh(f"{DOCKER.format('iptables-nft')}; {DOCKER.format('iptables-legacy')}")
    done = lab.run("audit", "--json", before=no_tools)
    [cause] = json.loads(done.stdout)["unchecked"]
    assert done.returncode == 1 and "apt install nftables" in cause and "apt install iptables" in cause
    done = lab.run("audit", before=["setpriv", "--bounding-set=-net_admin"])
    assert done.returncode == 1 and "NOT CHECKED  translated ports" in done.stdout and "ok" not in done.stdout.split()


def test_server_whose_process_is_out_of_sight_is_open(lab, etc):
    script = "import socket, sys; s = socket.socket(type=2); s.bind(('', 51820)); print(flush=True); sys.stdin.read()"
    lab.popen([*as_user(1234), PYTHON, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE).stdout.readline()
    done = lab.run("audit", "--json", before=["unshare", "--pid", "--fork", "--mount-proc"])
    assert [(each["state"], each["pid"]) for each in json.loads(done.stdout)["listeners"]] == [("open", None)]
