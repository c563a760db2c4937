"""What must hold from boot. All of it shares one reboot."""

import pytest
from guest_knocks import SEQUENCE
from guest_scene import ALLOWED, NETWORK, PORT, SERVER

pytestmark = pytest.mark.only_on("debian13")

BLOCKED = 66


@pytest.fixture(scope="module")
def booted(shared_scene):
    scene = shared_scene
    scene.hammer("[Unit]\nDefaultDependencies=no\nBefore=web.socket\n[Install]\nWantedBy=sockets.target\n")
    scene.file("/etc/alfwrapper/xdp-near.rules", f"Deny=192.0.2.{BLOCKED}\n")
    scene.file("/usr/local/sbin/make-network", NETWORK)
    scene.unit(
        "make-network.service",
        """
        [Unit]
        After=network-pre.target
        [Service]
        Type=oneshot
        ExecStart=sh -e /usr/local/sbin/make-network
        [Install]
        WantedBy=multi-user.target
        """,
    )
    scene.web(f"Allow={ALLOWED}\nKnock={SEQUENCE}")
    enabled = "hammer.service web.socket make-network.service alfwrapper-xdp@near.service"
    scene.stop_afterwards("alfwrapper-xdp@near.service")
    scene.afterwards(f"systemctl disable {enabled}; ip link delete near; ip netns delete far")
    scene.run(f"systemctl enable {enabled}")
    scene.afterwards("rm -f /var/lib/alfwrapper/kept-entries.sqlite")
    scene.run("systemctl start web.socket; alfwrapper deny web.socket 198.51.100.7 --keep --for 2h --tag jail")
    scene.guest.reboot()
    return scene


def test_filter_holds_from_boot(booted):
    counts = booted.hammered()
    print(counts)
    assert counts["handshakes"] > 0, "the client must have been queued before the filter was on"
    assert booted.witnessed() == []
    booted.assert_filtered()
    assert booted.witnessed() == ["start", ALLOWED]


def test_kept_entry_returns_after_a_reboot_with_less_time(booted):
    (row,) = booted.status()["web"]["live"]
    assert (row["prefix"], row["tags"]) == ("198.51.100.7", ["jail"]) and 3600 < row["seconds_left"] < 7200


def test_knocks_are_heard_after_a_reboot(booted):
    read = f"cat </dev/tcp/{SERVER}/{PORT}"
    assert booted.reach(20, PORT) == "dropped"
    assert booted.far(20, f"knock {SERVER} {SEQUENCE.replace(',', ' ')}; {read}").stdout == "hello, 192.0.2.20\n"


def assert_blocks(scene, mode):
    """Nothing listens on the port, so a frame that passes is answered with a reset."""
    assert scene.status()["near"]["mode"] == mode
    assert (scene.reach(BLOCKED + 1, 9), scene.reach(BLOCKED, 9)) == ("refused", "dropped")


def test_xdp_attaches_at_boot_to_an_interface_that_comes_late_and_works_in_both_modes(booted):
    booted.run("until systemctl is-active alfwrapper-xdp@near.service; do sleep 1; done")
    booted.run("systemctl reload alfwrapper-xdp@near.service")
    assert_blocks(booted, "native")
    booted.run("systemctl stop alfwrapper-xdp@near.service")
    assert "xdp" not in booted.output("ip link show near")
    booted.run("alfwrapper xdp attach near --mode generic --rules /etc/alfwrapper/xdp-near.rules")
    assert_blocks(booted, "generic")
