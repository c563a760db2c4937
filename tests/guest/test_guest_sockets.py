"""Sockets as only systemd, or only the guests' kernels, make them."""

import pytest
from guest_scene import ALLOWED, COMPANION, DENIED, HOOK, INSIDE, PORT, SERVED, UNITS, WITNESS

pytestmark = pytest.mark.only_on("debian12")


def test_connections_come_back_from_the_descriptor_store(scene):
    start = f"ExecStart=alfwrapper run --allow {ALLOWED} --rate 100/s -- /usr/bin/python3 {INSIDE}/storer.py"
    scene.unit("web.socket", f"[Socket]\nListenStream={PORT}\n")
    scene.unit("web.service", f"[Service]\nType=notify\nFileDescriptorStoreMax=9\n{start}\n")
    lines = scene.output(f"""
        systemctl daemon-reload; systemctl start web.socket web.service
        exec 7<>/dev/tcp/{ALLOWED}/{PORT}; head -n 1 <&7
        systemctl restart web.service; head -n 1 <&7
    """)
    assert lines.splitlines() == [SERVED, "kept"]
    scene.assert_filtered()


KEEPS_ITS_LISTENER = f"""
    import os, socket
    from systemd import daemon
    listener = socket.socket(fileno=3) if "LISTEN_FDS" in os.environ else socket.create_server(("", {PORT}))
    daemon.notify("FDSTORE=1\\nFDNAME=http\\nREADY=1", fds=[listener.fileno()])
    while True:
        connection, address = listener.accept()
        with connection:
            connection.sendall(f"hello, {{address[0]}}\\n".encode())
"""


def test_listener_from_the_descriptor_store_gets_the_current_rules(scene):
    scene.file("/run/keeps.py", KEEPS_ITS_LISTENER)
    service = "[Service]\nType=notify\nFileDescriptorStoreMax=1\nExecStart=/usr/bin/python3 /run/keeps.py\n"
    scene.unit("web.service", f"{COMPANION}{service}[X-Alfwrapper]\nAllow={DENIED}\n")
    scene.run(f"""
        systemctl daemon-reload; systemctl start web.service
        sed -i s/{DENIED}/{ALLOWED},127.0.0.3/ {UNITS}/web.service
        systemctl daemon-reload; systemctl restart web.service
        alfwrapper deny web 127.0.0.3 --no-keep
    """)
    assert scene.ask(ALLOWED, DENIED, "127.0.0.3") == [SERVED, "dropped", "dropped"]
    assert [(each["addresses"], each["problems"]) for each in scene.status().values()] == [
        ([f"tcp:0.0.0.0:{PORT}"], [])
    ]


def test_protect_lets_run_take_its_dry_run_and_loses_no_ban(scene):
    scene.web(rules="", hook="", service="DynamicUser=yes", log="/dev/null")
    scene.forget_rules_afterwards()
    scene.run(f"alfwrapper protect web.socket --allow {ALLOWED} --dry-run", timeout=300)
    assert scene.ask(DENIED) == [f"hello, {DENIED}"]
    scene.run(f"alfwrapper deny web {DENIED} --no-keep; alfwrapper protect web.socket --allow localhost", timeout=300)
    scene.assert_filtered()
    assert [row["keep"] for row in scene.status()["web"]["live"]] == [False]
    assert scene.show("web.service", "Environment") == ""


def test_packets_through_a_vrf_count_as_arriving_on_the_vrf(scene):
    scene.network()
    scene.afterwards("ip link delete blue; sysctl -q net.ipv4.tcp_l3mdev_accept=0")
    scene.run("ip link add blue up type vrf table 7; ip link set near master blue; sysctl net.ipv4.tcp_l3mdev_accept=1")
    rules = "[X-Alfwrapper 81]\nInterface=near\n[X-Alfwrapper 82]\nInterface=blue\n"
    rules += "[X-Alfwrapper 83]\nDeny=any\nTrustInterface=near\n[X-Alfwrapper 84]\nDeny=any\nTrustInterface=blue\n"
    listen = "".join(f"ListenStream={port}\n" for port in range(81, 85))
    scene.unit("web.socket", f"[Socket]\n{listen}{HOOK}\n{rules}")
    scene.unit("web.service", f"[Service]\nExecStart={WITNESS}\n")
    scene.run("systemctl daemon-reload; systemctl start web.socket")
    assert "near is part of blue" in scene.said()
    assert scene.reach(20, 81, 82, 83, 84) == "dropped connected dropped connected"
