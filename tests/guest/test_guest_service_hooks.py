"""Rules in a service's own unit, a service with a socket unit, and a user's service."""

import pytest
from guest_scene import ALLOWED, COMPANION, DENIED, INSIDE, PORT, PYTHON, SERVED, UNITS

GREETER = f"{PYTHON} {INSIDE}/greeter.py"
ALICE = "/home/alice/.config/systemd/user"
OTHER = "127.0.0.3"


@pytest.mark.only_on("debian13")
def test_sandboxed_service_ships_rules_for_each_of_its_ports(scene):
    scene.unit(
        "app.service",
        f"""
        [Service]
        Type=notify
        DynamicUser=yes
        ProtectControlGroups=yes
        TimeoutStartSec=10min
        ExecStartPre=+alfwrapper attach --unit %n
        ExecStart={GREETER} 8081 8082
        [X-Alfwrapper]
        Allow={ALLOWED}
        [X-Alfwrapper 8082]
        Allow={OTHER}
        """,
    )
    scene.start("app.service", timeout=300)
    assert scene.ask(ALLOWED, OTHER, port=8081) == [SERVED, "dropped"]
    assert scene.ask(ALLOWED, OTHER, port=8082) == ["dropped", f"hello, {OTHER}"]


@pytest.mark.only_on("debian13")
def test_run_in_a_unit_covers_the_whole_program_and_leaves_no_cgroup(scene):
    start = f"ExecStart=alfwrapper run --allow {ALLOWED} -- {GREETER} 8081"
    scene.unit("app.service", f"[Service]\nType=notify\nTimeoutStartSec=5min\n{start}\n")
    leaves = "find /sys/fs/cgroup -name 'alfwrapper-run-*' | wc -l"
    scene.start("app.service")
    scene.run("systemctl restart app.service")
    scene.assert_filtered(8081)
    assert scene.output(leaves) == "1"
    assert scene.output(f"systemctl stop app.service; {leaves}") == "0"
    assert scene.show("app.service", "Result") == "success"


@pytest.mark.only_on("debian13")
def test_second_thoughts_and_typos_neither_open_a_service_nor_stop_it_in_silence(scene):
    scene.unit("app.service", f"[Service]\nType=notify\nRestart=always\nRestartSec=1h\nExecStart={GREETER} {PORT}\n")
    scene.file("/run/allowed.txt", ALLOWED)
    scene.forget_rules_afterwards()
    protect, drop_in = "alfwrapper protect app.service", f"{UNITS}/app.service.d/alfwrapper.conf"
    scene.start("app.service")
    assert "gone after a reboot" in scene.run(f"{protect} --allow-file /run/allowed.txt", timeout=400).stderr
    assert "Allow=any" in scene.run(f"{protect} --port {PORT} --deny {OTHER}", check=False).stderr
    scene.assert_filtered()

    scene.run(f"{protect} --try 1h --allow {DENIED}; echo Allow=typo >>{drop_in}")
    assert "a trial is running" in scene.run("alfwrapper reload app").stderr
    assert "was edited during the trial" in scene.run("alfwrapper protect --confirm app", check=False).stderr
    pid = scene.show("app.service", "MainPID")
    scene.run("systemctl stop 'alfwrapper-trial@*'", timeout=300)
    scene.assert_filtered()
    assert scene.show("app.service", "MainPID") == pid

    scene.run("rm -r /var/lib/alfwrapper/last-good/app.service")  # With that, the typo would not stop it.
    assert scene.run("systemctl daemon-reload; systemctl restart app.service", check=False).returncode
    assert "see `journalctl -u app.service`" in scene.output("alfwrapper audit", check=False)


@pytest.mark.only_on("debian12")
def test_protect_covers_a_service_s_socket_unit_and_a_socket_s_port_cannot_be_retaken(scene):
    scene.unit("app.socket", f"[Socket]\nListenStream=127.0.0.1:{PORT}\n")
    scene.unit("app.service", f"[Service]\nType=notify\nExecStart={GREETER} 8081 127.0.0.4:{PORT}\n")
    scene.forget_rules_afterwards()
    scene.start("app.socket app.service")
    pid = scene.show("app.service", "MainPID")
    assert f"tcp:127.0.0.1:{PORT}" in scene.output(f"alfwrapper protect app --allow {ALLOWED}", timeout=400)
    assert scene.show("app.service", "MainPID") == pid
    for script in ("true", "systemctl stop app.service; systemctl restart app.socket"):
        scene.run(script)
        assert scene.ask(DENIED, ALLOWED) == ["dropped", SERVED]
        assert scene.ask(DENIED, ALLOWED, port=8081) == ["dropped", SERVED]
    scene.run(f"alfwrapper allow app {DENIED} --tag visit; systemctl restart app.service")
    assert scene.ask(DENIED) == scene.ask(DENIED, port=8081) == [f"hello, {DENIED}"]
    scene.run(f"alfwrapper forget app {DENIED} --tag visit")
    assert scene.ask(DENIED) == scene.ask(DENIED, port=8081) == ["dropped"]

    # Rules that cannot be attached restart nothing, and those that need other code on the socket do.
    pid, protect = scene.show("app.service", "MainPID"), f"alfwrapper protect app.service --allow {OTHER}"
    stray = scene.output(f"""
        {PYTHON} -c 'import socket, time; s = socket.create_server(("", 8089)); time.sleep(300)' >/dev/null 2>&1 &
        until ss -Hltn sport = :8089 | grep -q .; do sleep 0.2; done
        echo $! | tee /sys/fs/cgroup/system.slice/app.service/cgroup.procs
    """)
    refusal = scene.run(protect, check=False).stderr
    assert "was created outside" in refusal and "all is back" in refusal
    assert scene.show("app.service", "MainPID") == pid
    assert scene.ask(OTHER, ALLOWED) == scene.ask(OTHER, ALLOWED, port=8081) == ["dropped", SERVED]
    scene.afterwards(f"rm -f {UNITS}/app.socket.d/once.conf /run/fail-once")
    once = "[Socket]\nExecStartPre=sh -c '! rm /run/fail-once'\n"
    scene.guest.put(f"{UNITS}/app.socket.d/once.conf", once)
    assert "all is back" in scene.run(f"kill {stray}; touch /run/fail-once; {protect} --rate 99/s", check=False).stderr
    assert scene.ask(OTHER, ALLOWED, port=8081) == scene.ask(OTHER, ALLOWED) == ["dropped", SERVED]
    assert "restarting app.socket" in scene.run(f"{protect} --rate 99/s", timeout=400).stderr
    assert scene.ask(ALLOWED, OTHER) == scene.ask(ALLOWED, OTHER, port=8081) == ["dropped", f"hello, {OTHER}"]

    scene.run(f"alfwrapper protect --undo app.service; alfwrapper protect app.socket --allow {ALLOWED}", timeout=400)
    retaken = f"import socket; print(socket.create_connection(('127.0.0.4', {PORT}), 2, ('%s', 0)).recv(99).decode())"
    assert scene.output(f'{PYTHON} -c "{retaken % ALLOWED}"') == SERVED
    assert "timed out" in scene.run(f'{PYTHON} -c "{retaken % DENIED}"', check=False).stderr
    assert scene.ask(DENIED, port=8081) == [f"hello, {DENIED}"]


@pytest.mark.only_on("debian13")
def test_user_s_service_gets_both_directions_through_the_broker(scene):
    scene.unit("upstream.service", f"[Service]\nExecStart={PYTHON} {INSIDE}/upstream.py\n")
    scene.afterwards(f"systemctl stop user@$(id -u alice).service; rm -r {ALICE}")
    scene.start("upstream.service user@$(id -u alice).service")
    scene.as_alice(f"mkdir -p {ALICE}")
    rules = f"Allow={ALLOWED}\nConnectAllow=127.0.0.5 port 9001"
    start = f"ExecStart={GREETER} 8081 to=127.0.0.5:9001 to=127.0.0.5:9002 to=127.0.0.6:9001"
    assertion = "AssertPathExists=%t/alfwrapper/filtered/%n"
    unit = f"{COMPANION}{assertion}\n[Service]\nType=notify\n{start}\n[X-Alfwrapper]\n{rules}\n"
    scene.guest.put(f"{ALICE}/app.service", unit)
    assert scene.as_alice("systemctl --user daemon-reload; systemctl --user start app.service", check=False).returncode
    assert "systemctl enable --now alfwrapper-broker.socket" in scene.said()

    scene.broker()
    hooked = f"[Service]\nExecStartPre=alfwrapper attach --unit %n{unit.partition('[Service]')[2]}"
    for text in (unit, hooked):
        scene.guest.put(f"{ALICE}/app.service", text)
        scene.as_alice("systemctl --user daemon-reload; systemctl --user restart app.service", timeout=300)
        assert scene.ask(DENIED, ALLOWED, port=8081) == ["dropped", f"{SERVED} reached refused refused"]
    # From a shell, whose cgroup is root's, and with every kind of rule that the verifier must accept.
    scene.afterwards("rm /home/alice/all.key")
    rules = f"--trust {ALLOWED} --deny {DENIED} --trust-interface wg0 --interface lo --mac 00:00:00:00:00:00 --rate 9/s"
    rules += " --knock-key all.key --knock-source-ports 7000 --connect-deny 127.0.0.6"
    scene.as_alice(
        f"""
        alfwrapper keygen all.key
        alfwrapper run --port 8082 {rules} -- {GREETER} 8082 to=127.0.0.5:9002 to=127.0.0.6:9001 &
        until ss -Hltn sport = :8082 | grep -q .; do kill -0 $!; sleep 1; done
        """,
        timeout=400,
    )
    assert scene.ask(DENIED, OTHER, ALLOWED, port=8082) == ["dropped", "dropped", f"{SERVED} reached refused"]
    assert scene.output("ls /var/cache/private/alfwrapper-broker") == "", "the broker had to compile"
