"""Docker and Podman in a guest, and clients on another machine that have a route to their networks."""

import json
from typing import NamedTuple

from guest_scene import INSIDE, PYTHON, SERVER

SERVER6 = "2001:db8::1"
FRIEND, STRANGER = ("192.0.2.10", "2001:db8::10"), ("192.0.2.99", "2001:db8::99")
FAR = "nsenter --net=/run/netns/far"
IMAGE = "localhost/tiny"

NETWORK = f"""
    sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.accept_dad=0
    ip netns add far
    ip -batch - <<END
    link add near type veth peer name far netns far
    address add {SERVER}/24 dev near
    address add {SERVER6}/64 dev near nodad
    link set near up
    END
    ip -n far -batch - <<END
    link set far up
    address add {FRIEND[0]}/24 dev far
    address add {STRANGER[0]}/24 dev far
    address add {FRIEND[1]}/64 dev far nodad
    address add {STRANGER[1]}/64 dev far nodad
    route add default via {SERVER}
    route add ::/0 via {SERVER6}
    END
"""
# With forwarding on before Docker starts, Docker leaves Podman's forwarded packets alone.
NETWORK_UNIT = """
    [Unit]
    Before=docker.service podman-restart.service
    [Service]
    Type=oneshot
    RemainAfterExit=yes
    ExecStart=sh -e /usr/local/lib/far-network
"""


class Web(NamedTuple):
    """A web server on port 80 of a container."""

    runtime: str
    name: str
    published: int
    addresses: tuple[str, ...]

    def command(self, options="", network="lan"):
        addresses = " ".join(f"--ip{'6' * (':' in each)} {each}" for each in self.addresses)
        how = f"--name {self.name} --network {network} {addresses} --publish {self.published}:80 {options}"
        return f"{self.runtime} run --detach --stop-signal KILL {how} {IMAGE} /busybox httpd -f -p 80"

    def ways(self, client):
        """The published port in both families, and each of the container's own addresses."""
        places = [(SERVER, self.published), (SERVER6, self.published), *((each, 80) for each in self.addresses)]
        return [f"{client[':' in host]},{host},{port}" for host, port in places]


def together(*scripts):
    """One script that runs these at once, and fails if any of them does."""
    return "".join(f"({each}) & pid{n}=$!\n" for n, each in enumerate(scripts)) + "".join(
        f"wait $pid{n}\n" for n in range(len(scripts))
    )


def set_up(scene):
    """Docker's network has no IPv6, as is its default, so those clients come through its proxy."""
    scene.file("/usr/local/lib/far-network", NETWORK)
    scene.file("/etc/systemd/system/far.service", NETWORK_UNIT)
    image = "tar -C /usr/bin -c busybox"
    in_docker = f"{image} | docker import - {IMAGE}; docker network create --subnet 172.30.0.0/24 lan"
    network = "podman network create --subnet 10.89.7.0/24 --subnet fd00:7::/64 lan"
    scene.run("systemctl start far.service")
    scene.run(together(f"systemctl start docker.service; {in_docker}", f"{image} | podman import - {IMAGE}; {network}"))


def assert_visits(scene, served=(), dropped=()):
    visits = [*(f"+{each}" for each in served), *dropped]
    found = scene.output(f"{FAR} {PYTHON} {INSIDE}/visit.py {' '.join(visits)}").split()
    assert dict(zip([*served, *dropped], found)) == {
        **dict.fromkeys(served, "served"),
        **dict.fromkeys(dropped, "dropped"),
    }


def assert_only_the_friend_gets_in(scene, *webs):
    served, dropped = ([way for web in webs for way in web.ways(client)] for client in (FRIEND, STRANGER))
    assert_visits(scene, served, dropped)


def audit(scene):
    return json.loads(scene.run("alfwrapper audit --json", check=False).stdout)
