"""`show`, and `explain` for whatever listens on a port, with filters that need no systemd."""

import shlex
import socket
from pathlib import Path

import pytest
from lab import PORT, dropped, served
from machine_lab import OTHER4, V4, MachineLab

from alfwrapper.control.protect import storage


def explain(lab, address, port=PORT):
    done = lab.run("explain", address, "--port", port)
    assert done.returncode == (0 if done.stdout.startswith("pass") else 1) and not done.stderr, done
    return done.stdout


def follow(lab, said):
    commands = said.partition("To let it in, run:\n")[2].splitlines()
    assert commands
    for command in commands:
        lab.ok(*shlex.split(command)[1:])


def test_show_prints_what_is_in_force_in_a_form_that_gives_the_same_rules(lab):
    lab.write("100% bad.txt", "127.0.0.3\n")
    rules = lab.write("rules", f"Allow=127.0.0.0/8\nDenyFile=100% bad.txt\n[X-Alfwrapper {PORT}:udp]\nAllow=::1\n")
    lab.serve("--rules", "rules")
    rules.write_text("Allow=any\n")
    shown = lab.ok("show", "web")
    assert f"# It needs {lab.folder}/100% bad.txt\n" in shown
    lab.write("elsewhere/copy", shown)
    assert lab.ok("check", "--rules", "elsewhere/copy").splitlines()[:3] == [
        "Allow=127.0.0.0/8",
        f"DenyFile={lab.folder}/100% bad.txt (1 entry)",
        f"[{PORT}:udp] Allow=::1",
    ]
    everything = lab.ok("show").splitlines()
    assert "# Allow=127.0.0.0/8" in everything and all(line.startswith("#") for line in everything)
    assert "no such filter" in lab.fails("show", "wbe")


@pytest.mark.parametrize("ban", ["", "127.0.0.3", "127.0.0.0/29"])
@pytest.mark.parametrize("allowed", ["127.0.0.9", "127.0.0.3,127.0.0.9"])
def test_explain_finds_the_filter_of_a_port_and_its_advice_lets_in_that_client_alone(lab, allowed, ban):
    lab.serve("--allow", "any", name="other", port=PORT + 1)
    lab.serve("--allow", allowed)
    if ban:
        lab.ok("deny", "web", ban)
    assert served("127.0.0.9") and "filtered by web" in explain(lab, "127.0.0.9")
    if ban or "," not in allowed:
        said = explain(lab, "127.0.0.3")
        assert dropped("127.0.0.3") and said.startswith("drop 127.0.0.3: ") and ("the live deny" in said) == bool(ban)
        follow(lab, said)
    assert served("127.0.0.3") and explain(lab, "127.0.0.3").startswith("pass") and dropped("127.0.0.4")


def test_explain_says_how_to_let_in_a_client_on_another_interface(lab):
    far, rules = lab.neighbour(), lab.write("rules", "Interface=lo\n")
    lab.serve("--rules", "rules")
    lab.serve("--interface", "lo", name="flags", port=PORT + 1)
    assert "with --trust 10.1.0.2 beside its --interface" in explain(lab, "10.1.0.2", PORT + 1)
    assert explain(lab, "10.1.0.2").endswith("add the line Trust=10.1.0.2 after rules:1.\n  alfwrapper reload web\n")
    rules.write_text("Interface=lo\nTrust=10.1.0.2\n")
    lab.ok("reload", "web")
    with far.entered():
        assert served("10.1.0.2", to="10.1.0.1") and dropped("10.1.0.3", to="10.1.0.1")


@pytest.mark.parametrize("name", ["systemd/system/web.service.d/alfwrapper.conf", "alfwrapper/machine.rules"])
def test_explain_cites_the_permanent_file_once_a_trial_is_confirmed(lab, etc, name):
    tried = Path(storage.trial_path(f"/etc/{name}"))
    tried.parent.mkdir(parents=True, exist_ok=True)
    tried.write_text("Deny=127.0.0.3\n")
    lab.serve("--rules", tried)
    permanent = etc(name, tried.read_text())
    assert f"{tried}:1: Deny=" in explain(lab, "127.0.0.3")
    tried.unlink()
    assert f" {permanent}:1: Deny=" in explain(lab, "127.0.0.3")


def test_explain_says_when_the_cause_is_no_filter(lab):
    assert explain(lab, "192.0.2.7") == f"drop 192.0.2.7: nothing listens on port {PORT}:tcp or {PORT}:udp\n"
    with socket.create_server(("127.0.0.1", PORT)):
        assert "on loopback only" in explain(lab, "192.0.2.7")
        assert explain(lab, "127.0.0.2").startswith("pass 127.0.0.2: no filter covers this port")
    with socket.create_server(("::", PORT), family=socket.AF_INET6):
        assert "for IPv6 only" in explain(lab, "192.0.2.7")
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("0.0.0.0", PORT))
        assert f"on udp:0.0.0.0:{PORT}" in explain(lab, "192.0.2.7")
        assert "nothing listens" in explain(lab, "192.0.2.7", f"{PORT}:tcp")
    assert "--port PORT" in lab.fails("explain", "192.0.2.7")
    assert "sudo" in lab.fails("explain", "192.0.2.7", "--port", PORT, user=1234)


def test_explain_asks_the_block_list_of_the_interface_that_the_client_arrives_on(lab):
    far = lab.neighbour()
    lab.serve("--allow", "any")
    lab.ok("xdp", "attach", "veth0", "--mode", "generic", "--deny", "10.1.0.3,127.0.0.3")
    assert explain(lab, "127.0.0.3").startswith("pass") and served("127.0.0.3")
    said = explain(lab, "10.1.0.3")
    assert said.startswith("drop") and "filtered by veth0" in said
    with far.entered():
        assert served("10.1.0.2", to="10.1.0.1") and dropped("10.1.0.3", to="10.1.0.1")
    follow(lab, said)
    with far.entered():
        assert served("10.1.0.3", to="10.1.0.1")


def test_explain_and_show_answer_for_the_machine_and_for_the_services_that_it_leaves_alone(lab):
    machine = MachineLab(lab)
    machine.agent().listen(81, 2049)
    machine.agent("web").listen(80)
    machine.ok("attach", "--cgroup", machine.root / "web", "--allow", V4[0])
    machine.close(rules := f"[X-Alfwrapper 2049]\nAllow={V4[0]}\n")
    for port, name in ((80, "web"), (81, "machine"), (2049, "machine")):
        for route in (V4, OTHER4):
            said = explain(lab, route[0], port)
            assert said.startswith("pass") == machine.reaches(port, route) and f"filtered by {name}." in said
    assert explain(lab, V4[0], 81).endswith(f"  alfwrapper protect --machine --add --port 81:tcp --allow {V4[0]}\n")
    assert explain(lab, "127.0.0.2", 81).startswith("pass") and served("127.0.0.2", 81)

    machine.ok("deny", "machine", V4[0])
    said = explain(lab, V4[0], 80)
    assert not machine.reaches(80) and said.endswith(f" forget machine {V4[0]}\n")
    follow(lab, said)
    assert machine.reaches(80)
    assert machine.ok("show", "machine") == f"[Target machine]\n{rules}"
