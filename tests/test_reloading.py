"""Reloads: of all filters, under the lock-out guard, and beside other commands."""

import os

import pytest
from lab import PORT, dropped, served, sh

LOGIN = {"env": {"SSH_CONNECTION": f"127.0.0.2 1 127.0.0.1 {PORT}"}}
LOOPBACK_MAC = "00:00:00:00:00:00"


def test_reload_all_goes_on_after_a_failure(lab):
    assert "no filters" in lab.ok("reload", "--all")
    for number, name in enumerate("abc"):
        lab.serve("--allow-file", lab.write(name, "127.0.0.2"), name=name, port=PORT + number)
        lab.write(name, "<html>" if name == "a" else "127.0.0.3")
    done = lab.run("reload", "--all")
    assert done.returncode == 2 and done.stderr.startswith("alfwrapper: a: ") and done.stderr.count("\n") == 1
    assert [line.partition(":")[0] for line in done.stdout.splitlines()] == ["b", "c"]
    assert served("127.0.0.2") and served("127.0.0.3", PORT + 1) and served("127.0.0.3", PORT + 2)
    assert dropped("127.0.0.3") and dropped("127.0.0.2", PORT + 2)
    lab.write("a", "127.0.0.3")
    assert lab.ok("reload", "--all").count("reloaded") == 3
    assert "either" in lab.fails("reload") and "either" in lab.fails("reload", "a", "--all")


@pytest.mark.parametrize(
    ("before", "after", "is_refused"),
    [
        (f"MAC={LOOPBACK_MAC}", "MAC=02:00:00:00:00:01", True),
        (f"MAC={LOOPBACK_MAC}", f"MAC=02:00:00:00:00:01 {LOOPBACK_MAC}\nDeny=10.0.0.1", False),
        (f"MAC={LOOPBACK_MAC}", "MAC=02:00:00:00:00:01\nTrust=127.0.0.2", False),
        ("MAC=02:00:00:00:00:01\nDryRun=yes", "MAC=02:00:00:00:00:01", True),
        ("MAC=02:00:00:00:00:01\nTrust=127.0.0.2", "MAC=02:00:00:00:00:01", True),
        ("Interface=lo", "Interface=eth9", True),
        ("Interface=lo\nTrustInterface=lo", "Interface=eth9\nTrustInterface=lo", False),
        ("Allow=127.0.0.2", "Deny=any\nTrust=127.0.0.2", False),
        ("[X-Alfwrapper 4242]\nAllow=127.0.0.2", "Allow=127.0.0.2\n[X-Alfwrapper 4242]\nAllow=::1", True),
        ("[X-Alfwrapper 4242]\nAllow=127.0.0.2", "Allow=::1\nDryRun=yes\n[X-Alfwrapper 4242]\nAllow=::1", True),
        ("[X-Alfwrapper 4242]\nAllow=127.0.0.2", "Allow=::1\n[X-Alfwrapper 4242]\nAllow=127.0.0.2", False),
    ],
)
def test_reload_refuses_exactly_the_rules_that_lock_out_its_ssh_connection(lab, before, after, is_refused):
    lab.serve("--rules", lab.write("rules", before))
    lab.write("rules", after)
    if is_refused:
        assert "lock out" in lab.fails("reload", "web", **LOGIN) and served("127.0.0.2")
        lab.ok("reload", "web", "--force", **LOGIN)
        assert dropped("127.0.0.2")
    else:
        lab.ok("reload", "web", **LOGIN)
        assert served("127.0.0.2")


def test_guard_and_explain_know_an_interface_by_its_alternative_name(lab):
    sh("ip link property add dev lo altname inner")
    lab.serve("--rules", lab.write("rules", "Interface=lo"))
    lab.write("rules", "Interface=inner")
    lab.ok("reload", "web", **LOGIN)
    assert served("127.0.0.2") and lab.ok("explain", "127.0.0.2", "--via", "lo", "--name", "web").startswith("pass")


def test_changed_set_entries_need_force_over_ssh(lab):
    lab.serve("--rules", lab.write("rules", "Filter=subnets.c\nSet=allow4,0,127.0.0.2/32").name)
    lab.ok("reload", "web", **LOGIN)
    lab.write("rules", "Filter=subnets.c\nSet=allow4,0,127.0.0.3/32")
    assert "lock out" in lab.fails("reload", "web", **LOGIN) and served("127.0.0.2")
    lab.ok("reload", "web", "--force", **LOGIN)
    assert dropped("127.0.0.2") and served("127.0.0.3")


def test_live_allow_does_not_excuse_removing_the_rule_that_admits_the_ssh_connection(lab):
    lab.serve("--rules", lab.write("rules", "Allow=127.0.0.2"))
    lab.ok("allow", "web", "127.0.0.2", "--for", "1h")
    lab.write("rules", "Allow=127.0.0.3")
    assert "lock out" in lab.fails("reload", "web", **LOGIN)
    lab.ok("reload", "web", "--force", **LOGIN)
    lab.ok("reload", "web", **LOGIN)  # Now it changes nothing for this client.


def test_deny_does_not_wait_while_a_reload_reads_its_lists(lab):
    path = lab.write("list", "127.0.0.0/24")
    lab.serve("--allow-file", path)
    path.unlink()
    os.mkfifo(path)
    reload = lab.spawn("reload", "web")
    with path.open("w", buffering=1) as pipe:
        deny = lab.spawn("deny", "web", "127.0.0.3")
        while deny.poll() is None:
            pipe.write("127.0.0.0/24\n")
            with pytest.raises(Exception, match="timed out"):
                reload.wait(0.2)
        assert deny.returncode == 0 and dropped("127.0.0.3") and served("127.0.0.2")
    assert reload.wait() == 0 and dropped("127.0.0.3") and served("127.0.0.2")


@pytest.mark.parametrize("given", ["subnets.c", "filters/subnets.c", "rules", "own.c"])
def test_filter_is_found_by_a_reload_from_another_folder(lab, given):
    lab.write("own.c", (lab.product / "filters/subnets.c").read_text())
    lab.write("rules", "Filter=subnets.c")
    flag = "--rules" if given == "rules" else "--filter"
    lab.serve(flag, given, "--set", "allow4,0,127.0.0.0/24", "--deny-file", lab.write("list", "127.0.0.2").name)
    lab.write("list", "127.0.0.3")
    lab.write("elsewhere/subnets.c", "not this one")
    elsewhere = {"before": ["env", "-C", "elsewhere"]}
    lab.ok("reload", "web", **elsewhere)
    assert served("127.0.0.2") and dropped("127.0.0.3") and dropped("127.0.1.2")
    assert lab.status(**elsewhere)["problems"] == lab.status()["problems"] == []
