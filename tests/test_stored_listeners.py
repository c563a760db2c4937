"""Listeners that a program opened, and that come back from systemd's descriptor store at its next start."""

import json

import pytest
from lab import PORT, dropped, inside, served
from own_ports import Program
from test_without_root import ALICE, Broker

from alfwrapper.kernel import sockets

EARLIER, LATER, ALWAYS = "127.0.0.2", "127.0.0.3", "127.0.0.4"


def first_run(lab, *words, **how):
    """Gives the listener that the program has left."""
    program = Program(lab, "run", "--name", "web", *words, "--allow", f"{EARLIER},{ALWAYS}", **how)
    fd = 3 if words else program.listen(PORT, kinds=["tcp"])(f"sockets['tcp', {PORT}].fileno()")
    listener = lab.enter_context(sockets.take(program.pid, fd))
    program.end()
    return listener


def next_run(lab, listener, *words, name="stored", **how):
    return lab.start("run", "--name", "web", *words, "--", sockets=[listener], env={"LISTEN_FDNAMES": name}, **how)


@pytest.mark.parametrize("name", ["stored", "http"])
@pytest.mark.parametrize("listen", [(), ("--listen", PORT)], ids=["whole program", "listen"])
def test_listener_gets_the_current_rules_and_later_changes(lab, listen, name):
    listener = first_run(lab, *listen)
    lab.ok("deny", "web", "127.0.0.5", "--no-keep")
    rules = lab.write("rules", f"Allow={LATER} {ALWAYS} 127.0.0.5")
    for _ in range(2):
        service = next_run(lab, listener, *listen, "--rules", rules, name=name)
        assert served(LATER) and dropped(EARLIER) and dropped("127.0.0.5")
        service.stop()
    next_run(lab, listener, *listen, "--rules", rules, name=name)
    lab.write("rules", f"Allow={EARLIER} {ALWAYS}")
    lab.ok("reload", "web")
    lab.ok("deny", "web", ALWAYS)
    assert served(EARLIER) and dropped(LATER) and dropped(ALWAYS)
    (status,) = json.loads(lab.ok("status", "--json"))["filters"]
    assert (status["type"], status["problems"]) == ("socket" if listen else "cgroup", [])
    assert status["addresses"] == [f"tcp:[::]:{PORT}"]


def test_rules_that_the_listener_cannot_get_are_refused(lab):
    listener, rules = first_run(lab), lab.write("rules", f"Allow={LATER}\nRate=9/s")
    how = {"sockets": [listener], "env": {"LISTEN_FDNAMES": "stored"}}
    assert "stop the service and then start it" in lab.fails(
        "run", "--name", "web", "--rules", rules, "--", "id", **how
    )
    next_run(lab, listener, "--rules", lab.write("rules", f"Allow={LATER}"))
    lab.write("rules", f"Allow={EARLIER}\nRate=9/s")
    assert "stop the service and then start it" in lab.fails("reload", "web")
    assert served(LATER) and dropped(EARLIER)


def test_listener_from_listen_is_recognised_without_privilege(lab):
    listener = first_run(lab, "--listen", PORT, user=ALICE)
    next_run(lab, listener, "--listen", PORT, "--allow", f"{EARLIER},{ALWAYS}", user=ALICE)
    assert served(EARLIER) and dropped(LATER)


def test_listener_gets_the_current_rules_through_the_broker(lab):
    Broker(lab)
    cgroup = lab.cgroup(ALICE)
    listener = first_run(lab, user=ALICE, cgroup=cgroup)
    next_run(lab, listener, "--allow", LATER, user=ALICE, before=inside(cgroup))
    assert served(LATER) and dropped(EARLIER)
