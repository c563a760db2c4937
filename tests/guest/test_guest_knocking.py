"""Knocking in front of real sshd and systemd."""

import pytest
from guest_knocks import KEY, LOGINS, RULES, SEQUENCE, SOURCE_PORTS, assert_login_needs_the_knock, make_key
from guest_scene import SERVER

pytestmark = pytest.mark.only_on("debian12")

LOSS = """
    nft add table inet loss
    nft add chain inet loss in '{ type filter hook prerouting priority 0; }'
    nft add rule inet loss in iifname '{ near, far }' numgen random mod 100 '<' 30 counter drop
"""


@pytest.fixture(scope="module", autouse=True)
def hidden_sshd(shared_scene):
    shared_scene.network()
    make_key(shared_scene)
    shared_scene.protect_ssh(RULES)


@pytest.mark.parametrize("kind", LOGINS)
def test_login_needs_a_knock(scene, kind):
    assert_login_needs_the_knock(scene, kind)


def test_client_gets_in_through_packet_loss(scene):
    """30% is lost in each direction."""
    scene.afterwards("nft delete table inet loss; ip netns exec far nft delete table inet loss")
    scene.run(LOSS)
    scene.far(40, LOSS)
    for host, knock in enumerate((f"--sequence {SEQUENCE}", f"--source-ports {SOURCE_PORTS}"), 41):
        assert "is open" in scene.far(host, f"alfwrapper knock {SERVER} 22 {knock} --timeout 60s").stdout
    assert scene.far(43, f"{LOGINS['signed']} echo in", timeout=300).stdout == "in\n"
    assert not scene.logs_in(44)
    assert "counter packets 0 " not in scene.output("nft list table inet loss")


def test_keeper_survives_the_hook_and_ends_with_the_socket(scene):
    """No later test needs sshd, and the undo starts it again."""
    keeper = scene.status()["ssh"]["keeper_pid"]
    assert scene.output(f"ps -o user= {keeper}") == "nobody"
    scene.run("systemctl daemon-reexec; systemctl restart ssh.service")
    assert scene.status()["ssh"]["keeper_pid"] == keeper and not scene.logs_in(45)
    scene.run(f"systemctl stop ssh.socket; while [ -e /proc/{keeper} ]; do sleep 0.1; done", timeout=20)
    assert scene.show("ssh.socket", "Result") == "success"
    assert scene.output("ss -Hlntu sport = :22") == ""


@pytest.mark.parametrize("user", ["root", "alice"], ids=["root", "CAP_BPF"])
def test_all_stock_rules_attach_together(scene, user):
    """All but Knock= for CAP_BPF alone, since hearing other ports takes CAP_NET_ADMIN."""
    scene.file("/etc/feed.txt", "192.0.2.52\n2001:db8:bad::/48\n")
    scene.afterwards("rm /run/all.key")
    mac = scene.output("ip netns exec far cat /sys/class/net/far/address")
    rules = f"--allow 192.0.2.50 --allow 2001:db8::/32 --deny-file /etc/feed.txt --interface near --mac {mac} "
    rules += f"--rate 100/s --knock-key /run/all.key --knock-source-ports {SOURCE_PORTS}"
    scene.run(f"install -m 600 -o {user} {KEY} /run/all.key")
    if user == "root":
        rules, service = f"{rules} --knock 7100,7200", ""
    else:
        service = "User=alice\nAmbientCapabilities=CAP_BPF\nCapabilityBoundingSet=CAP_BPF"
    scene.web(rules="", hook="", wrapper=f"alfwrapper run --listen 8090 {rules} --", service=service, log="")
    scene.run(
        """
        systemctl start web.service
        until ss -Hlnt sport = :8090 | grep -q .; do systemctl is-active web.service; sleep 1; done
    """,
        timeout=400,
    )
    read = f"cat </dev/tcp/{SERVER}/8090"
    assert scene.far(50, read).stdout == "hello, 192.0.2.50\n"
    assert scene.reach(51, 8090) == "dropped"
    assert scene.far(51, f"alfwrapper knock {SERVER} 8090 --key {KEY} --connect").stdout == "hello, 192.0.2.51\n"
