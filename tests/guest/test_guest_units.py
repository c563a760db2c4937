"""Rules in a socket unit are enforced from the first packet, or the unit does not start."""

import pytest
from guest_scene import ALLOWED, DENIED, HOOK, INSIDE, PORT, PYTHON, SERVED, UNITS, WITNESS

pytestmark = pytest.mark.only_on("debian13")

RESTARTS = 2


def test_denied_client_never_gets_through_a_restart(scene):
    scene.hammer()
    scene.web()
    scene.run("systemctl start web.socket hammer.service")
    for _ in range(RESTARTS):
        state = scene.output("""
            systemctl stop web.service
            systemctl restart web.socket
            sleep 0.1
            systemctl show --value --property=ActiveState web.service
        """)
        assert state == "inactive"
        assert scene.ask(ALLOWED) == [SERVED]
    counts = scene.hammered()
    print(counts)
    assert scene.witnessed() == ["start", ALLOWED] * RESTARTS
    assert counts["handshakes"] >= RESTARTS, "the client must have been queued before the filter was on"


def test_control_that_only_attaches_a_filter_does_leak(scene):
    """The usual way: the service puts a filter on its socket, and then accepts."""
    scene.hammer()
    scene.web(rules="", hook="", wrapper=f"{PYTHON} {INSIDE}/only_attach.py {ALLOWED}")
    scene.run("systemctl start hammer.service")
    for _ in range(2):
        scene.run("systemctl stop web.socket web.service; systemctl start web.socket")
        scene.assert_filtered()
    counts, leaks = scene.hammered(), scene.witnessed().count(DENIED)
    print(counts, f"leaks: {leaks}")
    assert leaks > 0


def test_bad_rules_leave_the_port_closed(scene):
    scene.web("Allow=10.0.0.0/33")
    assert scene.run("systemctl start web.socket", check=False).returncode
    assert scene.ask(ALLOWED, DENIED) == ["refused", "refused"]
    assert "web.socket:8: Allow=10.0.0.0/33" in scene.said()
    assert scene.witnessed() == []


def test_template_takes_its_drop_ins_and_leaves_a_unix_socket_alone(scene):
    listen = "ListenStream=127.0.0.1:%i\nListenStream=/run/site-%i.sock\nListenStream=[::1]:%i"
    scene.unit("site@.socket", f"[Socket]\n{listen}\n{HOOK}\n[X-Alfwrapper]\nAllow={DENIED}\n")
    scene.unit("site@.socket.d/10-all.conf", f"[X-Alfwrapper]\nAllow=\nAllow={ALLOWED}\n")
    scene.unit("site@8082.socket.d/20-one.conf", "[X-Alfwrapper]\nAllow=127.0.0.3 \\\n  ::1\n")
    scene.unit("site@.service", f"[Service]\nExecStart=alfwrapper run -- {WITNESS}\n")
    scene.start("site@8082.socket")
    sources = (ALLOWED, DENIED, "127.0.0.3", "::1")
    assert scene.ask(*sources, port=8082) == [SERVED, "dropped", "hello, 127.0.0.3", "hello, ::1"]
    client = "import socket; s = socket.socket(socket.AF_UNIX); s.connect('/run/site-8082.sock'); print(s.recv(99))"
    assert "hello, unix" in scene.output(f'{PYTHON} -c "{client}"')


@pytest.mark.only_on("debian12", "debian13")
def test_passed_descriptors_spare_the_hook_from_tracing_systemd(scene):
    """Debian 12's systemd ignores PassFileDescriptorsToExec=, so there the same unit must stay closed."""
    untraced = "setpriv --bounding-set=-sys_ptrace alfwrapper attach --unit %n"
    scene.web(hook=f"TimeoutSec=10min\nPassFileDescriptorsToExec=yes\nExecStartPost=+{untraced}")
    started = scene.run("systemctl start web.socket", check=False).returncode == 0
    assert started == (scene.guest.release >= 13)
    if started:
        scene.assert_filtered()
    else:
        assert scene.ask(ALLOWED) == ["refused"]
        assert "CAP_SYS_PTRACE" in scene.said()


def test_guard_refuses_when_a_drop_in_clears_the_hook(scene):
    scene.unit("web.socket.d/clear.conf", "[Socket]\nExecStartPost=\n")
    scene.web()
    assert "clear.conf:2" in scene.run("alfwrapper check --unit web.socket", check=False).stderr
    assert scene.run("systemctl start web.socket; systemctl start --wait web.service", check=False).returncode
    assert "has no filter" in scene.said()
    assert scene.witnessed() == []
    scene.run(f"rm {UNITS}/web.socket.d/clear.conf; systemctl daemon-reload; systemctl restart web.socket")
    scene.assert_filtered()


def test_shipped_drop_ins_filter_a_service_that_has_no_guard(scene):
    for kind in ("socket", "service"):
        scene.unit(f"web.{kind}.d/rules.conf", scene.run(f"cat /usr/share/alfwrapper/drop-ins/{kind}.conf").stdout)
    scene.web(rules=f"Deny={DENIED}", hook="", wrapper="")
    assert scene.output("systemd-analyze verify web.socket web.service 2>&1") == ""
    scene.run("systemctl start web.service")
    scene.assert_filtered()


def test_run_with_rules_serves_the_client_that_started_the_service(scene):
    service = "User=alice\nAmbientCapabilities=CAP_BPF"
    scene.web(rules="", hook="", wrapper=f"alfwrapper run --allow {ALLOWED} --", service=service, log="")
    scene.run("systemctl start web.socket")
    scene.assert_filtered()
    scene.run("systemctl restart web.service")
    scene.assert_filtered()
    scene.run("systemctl stop web.service; systemctl restart web.socket")
    assert scene.ask(DENIED, ALLOWED) == ["reset", SERVED]


@pytest.mark.only_on("debian12", "debian13")
def test_own_filter_fits_behind_the_stock_one_with_cap_bpf_alone(scene):
    """These kernels round each function's stack up further than newer ones do."""
    wrapper = f"alfwrapper run --deny {DENIED} --interface lo,wg0 --filter {INSIDE}/last_byte.c --"
    scene.web(rules="", hook="", wrapper=wrapper, service="User=alice\nAmbientCapabilities=CAP_BPF", log="")
    scene.run("systemctl start web.socket")
    assert scene.ask(ALLOWED) == ["reset"]  # It starts the service, and Filter= cannot judge what is already queued.
    assert scene.ask(DENIED, "127.0.0.9", ALLOWED) == ["dropped", "dropped", SERVED]


def test_changed_feed_is_reloaded(scene):
    feed = "/var/lib/alfwrapper/feeds/web/feed.txt"
    scene.file(feed, "127.0.0.3\n")
    scene.web(f"DenyFile={feed}")
    scene.stop_afterwards("alfwrapper-reload@web.path", "alfwrapper-reload@web.service")
    scene.run("systemctl start web.socket alfwrapper-reload@web.path")
    assert scene.ask(DENIED, "127.0.0.3") == [f"hello, {DENIED}", "dropped"]
    scene.run(
        f"""
        echo {DENIED} > {feed}.new
        mv {feed}.new {feed}
        until [ "$({PYTHON} {INSIDE}/ask.py tcp {PORT} {DENIED})" = dropped ]; do sleep 1; done
        """,
        timeout=60,
    )
    assert scene.ask(DENIED, "127.0.0.3") == ["dropped", "hello, 127.0.0.3"]
