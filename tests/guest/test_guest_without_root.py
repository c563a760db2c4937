"""A user with no privilege ships a `systemd --user` socket unit."""

import re

import pytest
from guest_scene import ALLOWED, DENIED, EXAMPLES, PORT, SERVED, WITNESS

pytestmark = pytest.mark.only_on("debian12")

FOLDER = "/home/alice/.config/systemd/user"
HOOK = "TimeoutSec=10min\nExecStartPost=alfwrapper attach --unit %n"
PASSING = "PassFileDescriptorsToExec=yes\n"
EXAMPLE_PORT = 8006


@pytest.fixture(scope="module", autouse=True)
def user_manager(shared_scene):
    shared_scene.afterwards("systemctl stop user@$(id -u alice).service")
    shared_scene.run("systemctl start user@$(id -u alice).service")


@pytest.fixture
def alice(scene):
    """The scene, with the example in alice's folder of units."""
    systemctl = "setpriv --reuid=alice env XDG_RUNTIME_DIR=/run/user/$(id -u alice) systemctl --user"
    scene.afterwards(f"{systemctl} stop mine.socket mine.service; {systemctl} reset-failed; rm -r {FOLDER}")
    scene.as_alice(f"mkdir -p {FOLDER}; cp {EXAMPLES}/user-service/* {FOLDER}")
    return scene


def set_yama(scene, scope):
    scene.afterwards(f"sysctl kernel.yama.ptrace_scope={scene.output('sysctl -n kernel.yama.ptrace_scope')}")
    scene.run(f"sysctl kernel.yama.ptrace_scope={scope}")


def write_units(scene, socket, rules, wrapper="alfwrapper run --"):
    scene.guest.put(f"{FOLDER}/mine.socket", f"[Socket]\nListenStream={PORT}\n{socket}\n[X-Alfwrapper]\n{rules}\n")
    scene.guest.put(f"{FOLDER}/mine.service", f"[Service]\nExecStart={wrapper} {WITNESS}\n")


def start(scene, **how):
    return scene.as_alice("systemctl --user daemon-reload; systemctl --user start mine.socket", **how)


@pytest.mark.parametrize(("broker", "scope"), [(False, 1), (True, 0)], ids=["alone, yama 1", "broker, yama 0"])
def test_allowed_client_is_served_at_first_activation_and_the_denied_one_never(alice, broker, scope):
    set_yama(alice, scope)
    if broker:
        alice.broker()
    start(alice)
    alice.assert_filtered(EXAMPLE_PORT)
    assert ("alice/mine" in alice.status()) == broker
    alice.as_alice("systemctl --user restart mine.service")
    alice.assert_filtered(EXAMPLE_PORT)
    alice.as_alice("systemctl --user stop mine.socket mine.service; systemctl --user start mine.socket")
    assert alice.ask(DENIED, ALLOWED, DENIED, port=EXAMPLE_PORT) == ["reset", SERVED, "dropped"]


@pytest.mark.parametrize(
    ("scope", "passing", "broker"),
    [(0, False, False), (1, True, True)],
    ids=["yama 0", "yama 1, passed, broker"],
)
@pytest.mark.only_on("debian12", "debian13")
def test_hook_filters_or_leaves_the_port_closed(alice, scope, passing, broker):
    set_yama(alice, scope)
    if broker:
        alice.broker()
    write_units(alice, PASSING * passing + HOOK, f"Allow={ALLOWED}")
    started = start(alice, check=False).returncode == 0
    # Debian 12's systemd cannot pass the sockets, and Debian 13's user manager cannot be traced at any scope.
    assert started == (passing if alice.guest.release >= 13 else scope == 0)
    if started:
        assert alice.ask(DENIED, ALLOWED) == ["dropped", SERVED]
    else:
        assert alice.ask(DENIED, ALLOWED) == ["refused", "refused"]
        assert "alfwrapper run --rules" in alice.said()


def test_keeper_of_a_hook_does_not_hold_up_the_stop(alice):
    set_yama(alice, 0)
    alice.broker()
    write_units(alice, PASSING + HOOK, f"Allow={ALLOWED}\nInterface=lo")
    start(alice)
    alice.assert_filtered()
    alice.as_alice("systemctl --user stop mine.socket mine.service", timeout=30)


def test_systemd_rates_the_broker_s_sandbox_as_ok(scene):
    report = scene.output("systemd-analyze security --no-pager alfwrapper-broker.service")
    print("\n".join(line for line in report.splitlines() if not line.startswith("✓")))
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", report)[1]) <= 2.0
