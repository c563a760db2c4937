"""The guests are the systems that the other tests take them for."""

import pytest
from guest_image import GuestError


def test_systemd_is_the_release_s_own(guest):
    assert guest.run("systemctl --version").stdout.split()[1] == {12: "252", 13: "257"}[guest.release]


def test_kernel_is_the_release_s_own(guest):
    assert guest.run("uname -r").stdout.startswith({12: "6.1.", 13: "6.12."}[guest.release])


def test_filter_size_limit_is_the_default(guest):
    assert int(guest.run("sysctl -n net.core.optmem_max").stdout) == {12: 20480, 13: 131072}[guest.release]


def test_modules_load_on_demand(guest):
    modules = guest.run("""
        unshare --net sh -ec '
            ip link add left type veth peer name right
            ip tuntap add mode tun
            nft add table inet smoke
            ss --all --tcp --udp >/dev/null
        '
        cut -d' ' -f1 /proc/modules
    """).stdout.split()
    assert {"veth", "tun", "inet_diag", "tcp_diag", "udp_diag", "nf_tables"} <= set(modules)


@pytest.mark.only_on("debian12")
def test_background_child_outlives_its_script(guest):
    child = int(guest.run("sleep 600 & echo $!", timeout=30).stdout)
    guest.run(f"kill {child}")


@pytest.mark.only_on("debian12")
def test_failure_shows_the_journal(guest):
    with pytest.raises(GuestError, match=r"(?s)exited with 3.*--- journal.*smoke-42"):
        guest.run("logger smoke-$((6 * 7)); exit 3")


@pytest.mark.only_on("debian12")
def test_guest_is_usable_after_a_timeout(guest):
    with pytest.raises(GuestError, match="did not end"):
        guest.run("sleep 600", timeout=1)
    assert guest.run("echo fine").stdout == "fine\n"
