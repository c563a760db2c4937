"""alfwrapper@.service: the filter is on before the daemon is, and nothing of the service's runs as root."""

import pytest
from guest_scene import ALLOWED, COMPANION, DENIED, INSIDE, PORT, PYTHON, SERVED, UNITS

GREETER = f"{PYTHON} {INSIDE}/greeter.py"
RULES = f"[X-Alfwrapper]\nAllow={ALLOWED}\n"
UNLIMITED = "[Unit]\nStartLimitIntervalSec=0\n"
CGROUP = "/sys/fs/cgroup/system.slice/app.service"


@pytest.mark.only_on("debian12")
def test_small_quick_service_in_a_root_of_its_own_starts_protected(scene):
    scene.forget_rules_afterwards()
    scene.afterwards("rm -rf --one-file-system /srv/jail")
    scene.run("mkdir -p /srv/jail/usr; ln -s usr/lib usr/lib64 /srv/jail")
    scene.unit(
        "jail.service",
        f"""
        [Service]
        Type=exec
        User=nobody
        RootDirectory=/srv/jail
        BindReadOnlyPaths=/usr
        TemporaryFileSystem=/usr/lib/python3/dist-packages
        MemoryMax=20M
        TimeoutStartSec=5
        ExecStart={GREETER} 8086
        """,
    )
    scene.run(f"alfwrapper protect jail.service --allow {ALLOWED} --rate 100/s; systemctl start jail.service")
    scene.await_listener(8086)
    scene.assert_filtered(8086)
    assert scene.show("jail.service", "TimeoutStartUSec") == "5s"


@pytest.mark.only_on("debian13")
def test_denied_client_gets_through_no_restart_or_crash_of_a_template_in_a_slice(scene):
    service = "io.app@a\\x2db.service"
    quoted = f"'{service}'"
    scene.unit(
        "io.app@.service",
        f"{UNLIMITED}{COMPANION}[Service]\nType=notify\nSlice=deep-down.slice\nRestart=always\nRestartSec=0\n"
        f"ExecStart={GREETER} {PORT}\n{RULES}",
    )
    scene.hammer()
    scene.start(f"hammer.service {quoted}")
    scene.run(f"""
        run() {{ systemctl show --value --property=InvocationID {quoted}; }}
        next() {{
            local before=$(run); "$@"
            until [ "$(run)" != $before ] && systemctl is-active {quoted}; do sleep 0.5; done
        }}
        start_then_restart() {{ systemctl start --no-block {quoted}; sleep $1; systemctl restart {quoted}; }}
        next systemctl kill --signal=KILL {quoted}
        next start_then_restart 0
        next start_then_restart 2
    """)
    scene.assert_filtered()
    counts = scene.hammered()
    assert counts["attempts"] > 100 and counts["handshakes"] == 0, counts
    assert [each["unit"] for each in scene.status().values()] == [service]


@pytest.mark.only_on("debian13")
def test_filter_outlasts_a_reload_of_systemd_and_a_leftover_process_that_ends_at_the_worst_moment(scene):
    """The drop-in holds the companion's job open, as a busy machine would. The service has no assertion to help it."""
    scene.unit(
        "app.service",
        f"{COMPANION}[Service]\nType=notify\nKillMode=process\nExecStart={GREETER} {PORT}\n{RULES}",
    )
    scene.file("/run/in-between", "systemctl daemon-reload; systemctl daemon-reexec")
    scene.unit("alfwrapper@app.service.service.d/slow.conf", "[Service]\nExecStartPost=sh -e /run/in-between\n")
    scene.start("--no-block app.service")
    scene.await_listener(PORT)
    scene.assert_filtered()

    pid = scene.output(f"sleep 600 >/dev/null 2>&1 & echo $! | tee {CGROUP}/cgroup.procs")
    scene.file("/run/in-between", f"kill {pid}; while [ -e /proc/{pid} ]; do sleep 0.2; done; sleep 2")
    scene.run("systemctl restart app.service")
    scene.assert_filtered()
    assert list(scene.status()) == ["app"]
    scene.run(f'while [ -n "$(cat {CGROUP}/alfwrapper-start/cgroup.procs)" ]; do sleep 0.5; done', timeout=60)


@pytest.mark.only_on("debian13")
def test_companion_waits_for_what_the_service_waits_for(scene):
    """Its list, its socket and its network namespace are all made by units that it is ordered after."""
    scene.afterwards("rm -f /run/late.txt; ip netns delete own")
    script = f"sleep 8; echo {ALLOWED} >/run/late.txt; ip netns add own; ip -n own link set lo up name inner"
    scene.unit("late.service", f"[Service]\nType=oneshot\nExecStart=sh -ec '{script}'\n")
    scene.unit(
        "app.service",
        f"{COMPANION}Wants=late.service\nAfter=late.service\n[Service]\nType=notify\n"
        f"NetworkNamespacePath=/run/netns/own\nExecStart={GREETER} {PORT}\n"
        "[X-Alfwrapper]\nAllowFile=/run/late.txt\nInterface=inner\n",
    )
    scene.start("app.service")
    answers = scene.output(f"ip netns exec own {PYTHON} {INSIDE}/ask.py tcp {PORT} {ALLOWED} {DENIED}")
    assert answers.splitlines() == [SERVED, "dropped"]


@pytest.mark.only_on("debian12")
def test_service_never_starts_without_its_filter_and_a_second_start_changes_nothing(scene):
    scene.unit("app.service", f"{UNLIMITED}[Service]\nType=notify\nExecStart={GREETER} {PORT}\n")
    drop_in = f"{UNITS}/app.service.d/alfwrapper.conf"
    scene.forget_rules_afterwards()
    scene.run(f"alfwrapper protect app.service --allow {ALLOWED}; systemctl start app.service")
    pid = scene.show("app.service", "MainPID")
    scene.run(f"sed -i s/^Allow=/#Allow=/ {drop_in}; systemctl daemon-reload; systemctl start app.service")
    assert scene.run("systemctl stop alfwrapper@app.service.service", check=False).returncode
    assert scene.show("app.service", "MainPID") == pid
    scene.assert_filtered()

    scene.run("rm -r /var/lib/alfwrapper/last-good/app.service")  # With that, it would get its earlier rules.
    for how in ("restart --job-mode=ignore-dependencies", "start"):
        assert scene.run(f"systemctl {how} app.service", check=False).returncode
        assert scene.ask(ALLOWED) == ["refused"]
    assert "no rules" in scene.output("journalctl --sync; journalctl --boot --unit app.service")
    report = scene.output("alfwrapper audit", check=False)
    assert "app.service: rules not in force" in report and "cleanup" not in report

    # A cgroup that outlives its filter does not pass for a filtered one.
    assert "It is not running" in scene.output(f"alfwrapper protect app.service --allow {ALLOWED}")
    scene.run("systemctl start app.service")
    scene.run("test -e /run/alfwrapper/filtered/app.service; alfwrapper detach app")
    scene.run("test ! -e /run/alfwrapper/filtered/app.service; systemctl stop app.service")

    scene.afterwards(f"rm {UNITS}/hidden.service")
    masked = scene.run(f"ln -s /dev/null {UNITS}/hidden.service; alfwrapper protect hidden --deny any", check=False)
    assert "hidden.service: systemd says it is masked" in masked.stderr


@pytest.mark.only_on("debian12")
def test_start_that_comes_to_nothing_leaves_no_filter_for_a_later_one(scene):
    """A condition ends the first start, a dependency the second, and the start limit the third."""
    plain = f"[Service]\nType=notify\nExecStart={GREETER} {PORT}\n"
    scene.unit("app.service", f"{COMPANION}ConditionPathExists=/run/app-may-start\n{plain}{RULES}")
    scene.unit("broken.service", "[Service]\nType=oneshot\nExecStart=sh -c 'sleep 1; false'\n")
    scene.unit("needy.service", f"{COMPANION}Requires=broken.service\nAfter=broken.service\n{plain}{RULES}")
    limit = "StartLimitIntervalSec=1h\nStartLimitBurst=1\n"
    scene.unit("crashing.service", f"{COMPANION}{limit}[Service]\nExecStart=false\nRestart=always\n{RULES}")
    scene.afterwards("rm -f /run/app-may-start")
    settle = 'while [ -n "$(systemctl list-jobs --no-legend)" ]; do sleep 0.5; done'
    scene.load()
    scene.run(f"""
        systemctl start app.service needy.service crashing.service || true
        until systemctl is-failed crashing.service; do sleep 0.5; done; {settle}
    """)
    assert scene.status() == {}

    # A start that follows a skipped one at once meets its clean-up, and must keep its own filter.
    scene.unit("alfwrapper-cleanup@app.service.service.d/slow.conf", "[Service]\nExecStartPre=sleep 3\n")
    scene.run("systemctl daemon-reload; systemctl start app.service; touch /run/app-may-start")
    scene.run(f"systemctl start app.service; {settle}")
    scene.assert_filtered()

    scene.run(f"rm /run/app-may-start; systemctl restart app.service; {settle}")
    scene.unit("app.service", plain)
    scene.run("systemctl daemon-reload; systemctl start app.service")
    assert scene.ask(DENIED) == [f"hello, {DENIED}"]


@pytest.mark.only_on("debian13")
def test_rules_that_a_companion_cannot_enforce_are_refused(scene):
    scene.unit("app.socket", f"[Socket]\nListenStream={PORT}\nAccept=yes\n")
    scene.unit("app@.service", f"{COMPANION}[Service]\nStandardInput=socket\nExecStart=echo hello\n{RULES}")
    stays = "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=echo\nExecStop=echo\n"
    scene.unit("stays.service", f"{COMPANION}{stays}[X-Alfwrapper]\nConnectDeny=any\n")
    scene.start("app.socket stays.service")
    assert scene.ask(DENIED)[0] in ("closed", "reset")
    assert "move it to the socket unit" in scene.said()
    assert scene.show("app.socket", "NConnections") == "0"
    cause = "reload and stop commands"
    assert cause in scene.run("alfwrapper protect stays.service --connect-deny any", check=False).stderr
    assert cause in scene.output("alfwrapper audit", check=False)
