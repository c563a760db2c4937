"""The maps of a C filter: their types, `map`, and reloading Set=."""

import json
import signal
import threading

from lab import PORT, client, dropped, eventually, inside, served
from test_changes import stopped_at

TYPES = """
#include "alfwrapper.h"
struct mac { u8 bytes[6]; };
struct name { char text[8]; };
struct mixed { u8 flag; struct alf_address who; s16 pair[2]; struct name name; };
struct bits { u32 low : 4, high : 28; };
struct prefix4 { u32 length, word; };
typedef u8 secret[4];
BPF_HASH(banned, struct alf_address, u8, 3);
BPF_HASH(names, struct mac, struct name);
BPF_HASH(others, secret, struct mixed);
BPF_ARRAY(flags, struct bits, 2);
BPF_LPM_TRIE(networks, struct prefix4, s32, 8);
BPF_PERCPU_ARRAY(seen, u64, 1);
BPF_QUEUE(queue, u32, 4);
int filter(struct __sk_buff *skb)
{
    struct alf_address from;
    seen.increment(0);
    return alf_source(skb, &from) && !banned.lookup(&from) ? ALF_PASS : ALF_DROP;
}
"""
# Only an address that is in both maps passes.
BOTH = """
#include "alfwrapper.h"
BPF_HASH(first, struct alf_address, u8, 400);
BPF_HASH(second, struct alf_address, u8, 400);
int filter(struct __sk_buff *skb)
{
    struct alf_address from;
    return alf_source(skb, &from) && first.lookup(&from) && second.lookup(&from) ? ALF_PASS : ALF_DROP;
}
"""


def entries(lab, name):
    return {row["key"]: row["value"] for row in json.loads(lab.ok("map", "web", name, "--json"))}


def test_map_reads_and_changes_entries_by_their_types(lab):
    mixed = "flag=1 who=2001:db8::1 pair='-1 2' name='a b'"
    sets = ["banned,127.0.0.2,1", "names,02:00:00:00:00:0A,alice", f"others,0xdeadbeef,{mixed}", "flags,1,21000000"]
    lab.serve("--filter", lab.write("own.c", TYPES), *(f"--set={each}" for each in sets))
    assert dropped("127.0.0.2", udp=True) and served("2001:db8::2", udp=True)
    assert lab.ok("map", "web", "seen", 0) == "2\n"
    assert "banned hash struct alf_address unsigned char 3" in " ".join(lab.ok("map", "web").split())
    assert entries(lab, "names") == {"02000000000a": "alice"} and entries(lab, "others") == {"deadbeef": mixed}
    assert entries(lab, "flags") == {"0": "00000000", "1": "21000000"}

    lab.ok("map", "web", "banned", "2001:db8::2", 1)
    lab.ok("map", "web", "banned", "127.0.0.2", "--delete")
    assert served("127.0.0.2") and dropped("2001:db8::2") and entries(lab, "banned") == {"2001:db8::2": "1"}
    assert lab.run("map", "web", "banned", "127.0.0.2").returncode == 1
    lab.ok("map", "web", "networks", "10.0.0.0/8", "-5")
    assert lab.ok("map", "web", "networks", "10.1.2.3") == "-5\n" and entries(lab, "networks") == {"10.0.0.0/8": "-5"}

    for words, cause in (
        ("nosuch", "it has banned, flags"),
        ("queue", "only hashes"),
        ("banned 10.0.0.1 256", "unsigned 8-bit"),
        ("names 0200 bob", "12 hexadecimal digits"),
        ("names 020000000001 bartholomew", "holds 8"),
        ("others 00000000 colour=1", "flag=VALUE"),
        ("flags 2", "holds 2 entries"),
        ("networks 10.1.0.0/16 --delete", "no entry"),
    ):
        assert cause in lab.fails("map", "web", *words.split())
    lab.serve("--allow", "::1", name="plain", port=PORT + 1)
    assert "no C filter" in lab.fails("map", "plain")


def write_rules(lab, first, second, *more):
    lines = [f"Set={name},{each},1" for name, addresses in (("first", first), ("second", second)) for each in addresses]
    return lab.write("web.rules", "\n".join(["Filter=own.c", *lines, *more]))


def test_reload_puts_back_the_set_entries_that_map_changed(lab):
    sets = ["banned,127.0.0.2,1", "banned,127.0.0.3,1", "flags,1,21000000"]
    lab.serve("--filter", lab.write("own.c", TYPES), *(f"--set={each}" for each in sets))
    for words in ("banned 127.0.0.2 --delete", "banned 127.0.0.3 7", "banned 127.0.0.4 1", "flags 1 --delete"):
        lab.ok("map", "web", *words.split())
    assert served("127.0.0.2")
    lab.ok("reload", "web")
    assert dropped("127.0.0.2") and served("127.0.0.5")
    assert entries(lab, "banned") == dict.fromkeys(("127.0.0.2", "127.0.0.3", "127.0.0.4"), "1")
    assert entries(lab, "flags")["1"] == "21000000"


def test_reload_changes_set_entries_and_keeps_all_others(lab):
    lab.write("own.c", BOTH)
    lab.serve("--rules", write_rules(lab, ["127.0.0.2", "127.0.0.4"], ["127.0.0.2"]))
    lab.ok("map", "web", "second", "127.0.0.4", 1)
    write_rules(lab, ["127.0.0.3", "127.0.0.4"], ["127.0.0.3"])
    lab.ok("reload", "web")
    assert dropped("127.0.0.2") and served("127.0.0.3") and served("127.0.0.4")

    # These fit by themselves, but not beside the entry from `map`, so the reload fails halfway.
    write_rules(lab, ["127.0.0.2"], [f"127.0.{n // 200 + 1}.{n % 200}" for n in range(400)])
    assert "holds 400 entries" in lab.fails("reload", "web")
    assert entries(lab, "first") == entries(lab, "second") == {"127.0.0.3": "1", "127.0.0.4": "1"}
    assert served("127.0.0.3")
    write_rules(lab, [], [])
    lab.ok("reload", "web")
    assert (entries(lab, "first"), entries(lab, "second")) == ({}, {"127.0.0.4": "1"})

    lab.write("own.c", BOTH + "/* changed */")
    assert "must be restarted" in lab.fails("reload", "web")


def test_reload_never_admits_what_old_and_new_entries_both_deny(lab):
    """The stranger is kept out first by one map, then by the other, then by a stock rule."""
    friend, both = ["127.0.0.2"], ["127.0.0.2", "127.0.0.9"]
    lab.write("own.c", BOTH)
    service = lab.serve("--rules", write_rules(lab, both, friend))
    done = threading.Event()
    with client("127.0.0.9", udp=True) as stranger:

        def flood():
            for _ in range(300_000):
                stranger.sendto(b"x", ("127.0.0.1", PORT))
                if done.wait(0.0001):
                    return

        sender = threading.Thread(target=flood)
        sender.start()
        try:
            padding = [f"127.0.1.{n}" for n in range(250)]  # So that the change takes a while.
            for state in ((friend, both), (both + padding, both + padding, "Deny=127.0.0.9"), (both, friend)):
                write_rules(lab, *state)
                lab.ok("reload", "web")
        finally:
            done.set()
            sender.join()
    assert served("127.0.0.2", udp=True) and service.peers() == {"127.0.0.2"}
    assert lab.drops().keys() == {"filter", "denied"}


def test_reload_that_is_killed_at_any_step_leaves_the_old_rules_or_the_new(lab):
    """Each version lets in one client by its entries, and keeps out another by a stock rule."""

    def write(version):
        admitted = [f"127.0.0.{version}", "127.0.1.2", "127.0.1.3"]
        return write_rules(lab, admitted, admitted, f"Deny=127.0.1.{version}")

    lab.write("own.c", BOTH)
    lab.serve("--rules", write(version := 2))
    outcomes = set()
    for count in range(1, 30):
        write(wanted := 5 - version)
        status = lab.run("reload", "web", before=stopped_at(count)).returncode
        (version,) = (each for each in (2, 3) if not dropped(f"127.0.0.{each}"))
        assert dropped(f"127.0.1.{version}") and served(f"127.0.1.{5 - version}")
        outcomes.add((status, version == wanted))
        if status == 0:
            break
    assert outcomes == {(-signal.SIGKILL, False), (-signal.SIGKILL, True), (0, True)}


def test_next_command_ends_the_pause_of_a_reload_that_was_killed_with_its_child(lab):
    lab.write("own.c", BOTH)
    lab.serve("--rules", write_rules(lab, ["127.0.0.2"], ["127.0.0.2"]))
    write_rules(lab, ["127.0.0.3"], ["127.0.0.3"])
    script = """
import sys
from alfwrapper.bpf.own_filter import reloading
from alfwrapper.enforce import metadata
from alfwrapper.enforce import running
loaded = running.find("web").loaded
with reloading(loaded, metadata.read(loaded).origin.read()), open(sys.argv[1], "wb", 0) as kill:
    kill.write(b"1")
"""
    killed = lab.popen([*inside(cgroup := lab.cgroup()), "python3", "-c", script, cgroup / "cgroup.kill"])
    assert eventually(killed.poll) == -signal.SIGKILL and dropped("127.0.0.2") and dropped("127.0.0.3")
    assert "a reload was killed" in " ".join(
        json.loads(lab.run("status", "web", "--json").stdout)["filters"][0]["problems"]
    )
    lab.ok("deny", "web", "192.0.2.1")
    assert served("127.0.0.2") and dropped("127.0.0.3")


def test_filter_of_the_last_release_still_reloads(lab, last_release):
    lab.write("subnets.c", (last_release / "filters/subnets.c").read_text())
    rules = lab.write("web.rules", "Filter=subnets.c\nSet=allow4,0,127.0.0.2")
    lab.serve("--rules", rules, env={"PYTHONPATH": str(last_release)})
    lab.ok("reload", "web")
    assert "allow4" in lab.ok("map", "web") and served("127.0.0.2") and dropped("127.0.0.3")
    lab.write("web.rules", "Filter=subnets.c\nSet=allow4,0,127.0.0.3")
    lab.ok("reload", "web")
    assert served("127.0.0.3") and dropped("127.0.0.2")
