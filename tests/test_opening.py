"""Nothing opens unless the user said so: not in new rules, and not through a reload, an update or a restart."""

import json
import random
import re
import shutil

import pytest
from lab import PORT, dropped, served
from own_ports import Program, upstream
from test_starting import AS_UNIT, COPIES, UNIT, start

from alfwrapper.addresses.ports import UDP
from alfwrapper.addresses.prefixes import parse_address
from alfwrapper.control.apply import Caution
from alfwrapper.control.protect import rule_text
from alfwrapper.control.protect.editing import Edit, Editor, How
from alfwrapper.control.reloading import reload_together
from alfwrapper.enforce import judge, running
from alfwrapper.enforce.stored import last_good
from alfwrapper.errors import Error, collected_warnings
from alfwrapper.rules import verdict
from alfwrapper.systemd.origin import Origin

FRIEND, STRANGERS = "127.0.0.2", ("127.77.0.9", "2001:db8:77::9")
TCP_SECTION, UDP_SECTION = f"[X-Alfwrapper {PORT}:tcp]", f"[X-Alfwrapper {PORT}:udp]"


@pytest.fixture(autouse=True)
def first_start(lab):
    shutil.rmtree(COPIES, ignore_errors=True)


def is_closed():
    return served(FRIEND) and all(map(dropped, STRANGERS))


@pytest.mark.parametrize(
    ("rules", "line", "advised"),
    [
        ("Trust=10.0.0.1", 1, "Deny=any"),
        ("TrustInterface=wg0", 1, "Allow=any"),
        ("Trust=10.0.0.1\nConnectAllow=localhost", 1, "Allow=any"),
        ("Deny=0.0.0.0/0", 1, "Allow=::/0"),
        ("Rate=1/s\nDeny=::/0", 2, "Allow=0.0.0.0/0"),
        ("ConnectDeny=0.0.0.0/0", 1, "ConnectDeny=any"),
        ("ConnectDeny=0.0.0.0/0 port 25", 1, "ConnectAllow=any"),
        ("Allow=private\nDeny=10.0.0.1\nAllow=", 3, "Allow=any"),
        ("Deny=10.0.0.1\nAllowFile= # later", 2, "Allow=any"),
        ("KnockSourcePorts=7,9\nKnockSourcePorts=\nRate=1/s", 2, "Allow=any"),
        ("Allow=private\nConnectAllow=", 2, "ConnectAllow=any"),
        ("Allow=private\n[X-Alfwrapper 22]\n#Allow=10.0.0.1", 2, "Allow=any"),
        ("[X-Alfwrapper 22]\nAllow=10.0.0.1\n[X-Alfwrapper]\n#Allow=private", 3, "Allow=any"),
        ("Allow=private\n[X-Alfwrapper 80]\nRate=5/s", 3, "Allow=any"),
        ("Deny=10.0.0.1\n[X-Alfwrapper 80]\nRate=5/s", 3, "Allow=any"),
        ("Interface=wg0\n[X-Alfwrapper 80]\nDeny=10.0.0.1", 3, "Allow=any"),
        ("Allow=private\n[X-Alfwrapper 80]\nTrust=10.0.0.1", 3, "Deny=any"),
    ],
)
def test_rules_that_open_in_silence_are_refused_with_the_line_that_makes_them_load(lab, rules, line, advised):
    message = lab.fails("check", "--rules", lab.write("rules", rules))
    assert f"rules:{line}: " in message and advised in message
    lab.ok("check", "--rules", lab.write("rules", f"{rules}\n{advised}"))


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("Allow=any\nKnockSourcePorts=7,9", "without a knock"),
        ("Trust=::/0\nKnockSourcePorts=7,9", "without a knock"),
        ("Allow=192.0.2.7/2", "cut short"),
        ("Deny=2001:db8::/3", "cut short"),
        ("ConnectAllow=10.1.2.3/1 port 5", "cut short"),
        ("AllowFile=whole", "whole:2: 0.0.0.0/0 lets in everyone"),
        ("AllowFile=halves", "lets in everyone"),
        ("Allow=@whole", "lets in everyone"),
        ("Allow=10.0.0.1\nTrust=@any", "lets in everyone"),
        ("ConnectAllow=@any", "lets in everyone"),
        ("Deny=10.0.0.1 ; 10.0.0.2", "semicolon"),
        ("Allow=10.0.0.9-10.0.0.1", "not a range"),
        ("Allow=10.0.0.0/255.0.255.0", "not a netmask"),
        ("Allow=10.0.0.0 0.0.0.255", "looks like a netmask"),
    ],
)
def test_rules_that_admit_more_than_they_seem_to_are_refused(lab, etc, rules, cause):
    etc("alfwrapper/sets/whole.set", f"[Set]\nFile={lab.write('whole', '10.0.0.1' + chr(10) + '0.0.0.0/0')}\n")
    etc("alfwrapper/sets/any.set", "[Set]\nAddress=2000::/3\n")
    lab.write("halves", "0.0.0.0/1\n128.0.0.0/1\n")
    assert cause in lab.fails("check", "--rules", lab.write("rules", rules))


def test_section_for_a_port_that_the_socket_unit_lacks_is_refused(lab):
    unit = "[Socket]\nListenStream=8080\nExecStartPost=+alfwrapper attach --unit %n\n[X-Alfwrapper {}]\nAllow=private\n"
    assert "8080:tcp" in lab.fails("check", "--unit", lab.write("web.socket", unit.format(8008)))
    lab.ok("check", "--unit", lab.write("web.socket", unit.format(8080)))


def test_rules_are_read_as_people_write_them(lab):
    rules = """\
[x-alfwrapper]  # the usual ones
allow = 127.0.1.5/24, 127.0.2.10 - 127.0.2.12  # a subnet and a range
ALLOW=127.0.3.0/255.255.255.0 127.0.4.0 255.255.255.0 [2001:DB8:1::]/48  ; masks and brackets
Deny=127.0.1.1  # first \\
     127.0.1.2  # second
Trust=Link-Local
Rate=1000/Min
"""
    lab.serve("--rules", lab.write("rules", rules))
    assert all(map(served, ("127.0.1.200", "127.0.2.10", "127.0.2.12", "127.0.3.9", "127.0.4.9", "2001:db8:1::9")))
    assert all(map(dropped, ("127.0.1.1", "127.0.1.2", "127.0.2.9", "127.0.2.13", "127.0.5.1", "2001:db8:2::9")))


def test_file_whose_name_looks_like_a_comment_is_still_read(lab):
    lab.write("office #2", FRIEND)
    assert "(1 entry)" in lab.ok("check", "--rules", lab.write("rules", "AllowFile=office #2"))


def test_section_keeps_the_plain_sections_denials_and_their_exceptions(lab):
    plain = "Deny=any 127.1.0.0/16 127.2.0.0/16 127.3.0.1\nTrust=127.1.1.0/24 127.3.0.0/24\nAllow=127.1.2.0/24"
    lab.serve("--rules", lab.write("rules", f"{plain}\n{TCP_SECTION}\nAllow=any\n{UDP_SECTION}\nAllow=127.2.0.0/16"))
    assert dropped("127.1.0.1") and dropped("127.2.0.1")
    assert all(map(served, ("127.9.0.1", "127.1.1.1", "127.1.2.1", "127.3.0.1")))
    assert served("127.2.0.1", udp=True) and dropped("127.1.1.1", udp=True) and dropped("127.1.2.1", udp=True)
    assert "rules:1: Deny=" in lab.run("explain", "127.1.0.1", "--name", "web", "--port", PORT).stdout


CLOSED = f"Allow={FRIEND}\nDeny=10.0.0.1"


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (CLOSED, "Deny=10.0.0.1", "to everyone"),
        (CLOSED, f"{CLOSED}\nDryRun=yes", "dry run"),
        (f"{CLOSED}\nInterface=lo", CLOSED, "Interface="),
        (f"{CLOSED}\nMAC=00:00:00:00:00:00", CLOSED, "MAC="),
        (f"Allow=any\n{TCP_SECTION}\n{CLOSED}", "Allow=any", "to everyone"),
        (f"{CLOSED}\n{UDP_SECTION}\nAllow=any", f"{CLOSED}\nAllow=any", "to everyone"),
    ],
)
def test_reload_and_restart_refuse_an_opening_until_it_is_forced(lab, before, after, cause):
    service = start(lab, "--rules", lab.write("rules", before))
    lab.write("rules", after)
    assert cause in lab.fails("reload", "web") and is_closed()
    for _ in range(2):
        service.stop()
        service = start(lab, "--rules", "rules")
        assert is_closed() and "last in force" in service.said()
    assert re.search(f"last in force.*{cause}.*reload {UNIT} --force", lab.status()["problems"][0])
    lab.ok("reload", UNIT, "--force")
    rules = lab.status()["rules"]
    service.stop()
    assert "last in force" not in start(lab, "--rules", "rules").said() and lab.status()["rules"] == rules


def test_new_allow_any_opens_through_a_reload_and_a_restart(lab):
    service = start(lab, "--rules", lab.write("rules", CLOSED))
    lab.write("rules", "Allow=any")
    lab.ok("reload", "web")
    assert all(map(served, STRANGERS))
    lab.write("rules", CLOSED)
    lab.ok("reload", "web")
    service.stop()
    lab.write("rules", "Allow=any")
    start(lab, "--rules", "rules")
    assert all(map(served, STRANGERS)) and lab.status()["problems"] == []


def test_forced_opening_that_needs_a_new_socket_holds_at_the_restart(lab):
    service = start(lab, "--rules", lab.write("rules", CLOSED))
    lab.write("rules", "Rate=100/s")
    assert "must be restarted" in lab.fails("reload", "web", "--force") and is_closed()
    service.stop()
    start(lab, "--rules", "rules")
    assert served(STRANGERS[0])


@pytest.mark.parametrize("broken", ["Alow=127.0.0.2", "Allow=127.0.0.2/33", "Trust=127.0.0.2", "", "[X-Alfw"])
def test_unit_with_broken_rules_starts_with_the_last_ones_and_its_present_lists(lab, broken):
    lab.write("list", f"{FRIEND}\n127.0.0.3\n")
    start(lab, "--rules", lab.write("rules", "AllowFile=list")).stop()
    lab.write("list", f"{FRIEND}\n")
    start(lab, "--rules", lab.write("rules", broken))
    assert is_closed() and dropped("127.0.0.3") and "rules:1" in lab.status()["problems"][0]


def test_service_that_moves_to_another_port_keeps_both_closed(lab):
    origin = Origin([("--rules", str(lab.write("rules", f"[X-Alfwrapper 80]\nAllow={FRIEND}")))])
    last_good.remember(origin.read(), UNIT)
    lab.write("rules", f"[X-Alfwrapper 81]\nAllow={FRIEND}")
    with collected_warnings():
        assert all(last_good.read(origin, UNIT).section(port).closed for port in (80, 81))
        last_good.remember(origin.read(slots={81}), UNIT)
        lab.write("rules", "Alow=")
        assert last_good.read(origin, UNIT, slots={81}).section(81).closed
        with pytest.raises(Error, match="unknown key"):
            last_good.read(origin, UNIT, slots={82})
        lab.write("rules", f"Rate=9/s\n[X-Alfwrapper 81]\nAllow={FRIEND}")
        last_good.remember(origin.read(slots={80, 81}), UNIT)
        with pytest.raises(Error, match="correct the port"):
            last_good.read(origin, UNIT, slots={80, 82})


def test_unit_of_the_last_release_keeps_starting_with_rules_that_are_now_refused(lab):
    (COPIES / UNIT).mkdir(parents=True)
    (COPIES / UNIT / "started").write_text(json.dumps({"version": 1, "unit": UNIT}) + "\n")
    for _ in range(2):
        service = start(lab, "--rules", lab.write("rules", "Deny=0.0.0.0/0"))
        assert served(STRANGERS[1]) and dropped(STRANGERS[0]) and "Deny=any" in lab.status()["problems"][0]
        service.stop()
    start(lab, "--rules", lab.write("rules", "Trust=::1"))
    assert dropped(STRANGERS[0])


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: text.replace('"version": 1', '"version": 2')])
def test_damaged_or_later_copy_of_the_rules_is_not_used(lab, damage):
    start(lab, "--rules", lab.write("rules", CLOSED)).stop()
    [copy] = COPIES.glob("*/*.rules")
    copy.write_text(text := damage(copy.read_text()))
    lab.write("rules", "Trust=::1")
    assert "trust alone" in lab.fails("run", "--listen", PORT, "--rules", "rules", "--", "python3", **AS_UNIT)
    assert copy.read_text() == text


@pytest.mark.parametrize(
    "cut", [lambda text: text[: len(text) // 3].rpartition("\n")[0] + "\n", lambda text: text[:-14]]
)
def test_deny_list_that_was_cut_short_is_refused(lab, cut):
    text = "".join(f"127.0.9.{number}\n" for number in range(100, 130))
    service = start(lab, "--deny-file", lab.write("list", text))
    lab.write("list", cut(text))
    assert "shrank from 30" in lab.fails("reload", "web") and dropped("127.0.9.129")
    service.stop()
    start(lab, "--deny-file", lab.folder / "list")
    assert dropped("127.0.9.129") and served(FRIEND) and "shrank" in lab.status()["problems"][0]
    lab.write("list", text.partition("\n")[2])
    lab.ok("reload", "web")
    lab.write("list", cut(text))
    lab.ok("reload", "web", "--force")
    assert served("127.0.9.129")


@pytest.mark.parametrize("rule", ["AllowFile=/etc/alfwrapper/sets/list", "Allow=@listed", "Allow=@inline"])
@pytest.mark.parametrize("how", ["reload", "restart"])
def test_commenting_out_the_last_allowed_address_revokes_it(lab, etc, rule, how):
    def write(mark):
        etc("alfwrapper/sets/listed.set", "[Set]\nFile=list\n")
        etc("alfwrapper/sets/list", f"# The office\n{mark}127.0.0.3\n")
        etc("alfwrapper/sets/inline.set", f"[Set]\n{mark}Address=127.0.0.3\n")

    write("")
    service = start(lab, "--rules", lab.write("rules", f"{rule}\nTrust={FRIEND}"))
    assert served("127.0.0.3")
    write("#")
    if how == "reload":
        lab.ok("reload", "web")
    else:
        service.stop()
        start(lab, "--rules", "rules")
    assert dropped("127.0.0.3") and is_closed()


@pytest.mark.parametrize("note", ["", "replaces the expired lease"])
def test_revoked_row_is_left_out_and_a_doubtful_note_locks_nobody_out(lab, note):
    service = start(lab, "--allow-file", lab.write("list", f"{FRIEND}\n127.0.0.3\n"))
    lab.write("list", f"# do not block\n{FRIEND} # {note}\n127.0.0.3 # removed 2025-01-01\n")
    assert lab.run("reload", "web").returncode == (2 if note else 0) and dropped("127.0.0.3") != bool(note)
    service.stop()
    start(lab, "--allow-file", lab.folder / "list")
    assert is_closed() and dropped("127.0.0.3")


@pytest.mark.parametrize(
    ("flag", "note", "entries"),
    [
        ("--deny-file", "User root not allowed because not listed in AllowUsers", 2),
        ("--deny-file", "tried expired credentials", 2),
        ("--deny-file", "never block", 0),
        ("--deny-file", "expired", 0),
        ("--allow-file", "admin, do not block", 2),
        ("--allow-file", "no longer allowed", 0),
        ("--allow-file", "until 2020-01-01", 1),
    ],
)
def test_note_that_fits_its_rule_is_only_a_note(lab, flag, note, entries):
    done = lab.run("check", flag, lab.write("list", f"192.0.2.1\n192.0.2.2 # {note}\n"))
    assert f"({entries} entr" in done.stdout if entries else "list:2: " in done.stderr and done.returncode == 2


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        ("Allow=any\nConnectAllow=any port 443\n", "deny rules shrank from 5"),
        ("Allow=any\nDenyFile=list\nConnectAllow=any", "ends in the middle"),
    ],
)
def test_lost_deny_rules_and_a_line_that_is_cut_but_valid_are_refused(lab, after, cause):
    lab.write("list", "".join(f"127.0.9.{number}\n" for number in range(5)))
    service = start(lab, "--rules", lab.write("rules", "Allow=any\nDenyFile=list\nConnectAllow=any port 443\n"))
    lab.write("rules", after)
    assert cause in lab.fails("reload", "web")
    service.stop()
    start(lab, "--rules", "rules")
    assert dropped("127.0.9.1") and served(FRIEND) and "ConnectAllow=any port 443" in lab.status()["rules"]


def test_deleting_a_key_and_reloading_revokes_it_and_its_grants(lab):
    lost, kept = lab.key("lost"), lab.key("kept")
    stolen = lab.write("stolen.key", lost.read_text(), 0o600)
    lab.serve("--rules", lab.write("rules", rules := "KnockKeyFile=lost.key\nKnockKeyFile=kept.key\nKnockOpen=1h"))
    lab.ok("knock", "127.0.0.1", PORT, "--key", stolen)
    lost.unlink()
    lab.ok("reload", "web")
    assert dropped("127.0.0.1") and "lost.key is gone" in lab.status()["problems"][0]
    assert lab.run("knock", "127.0.0.1", PORT, "--key", stolen, "--timeout", "1s").returncode
    lab.write("rules", f"{rules}\nKnockKeyFile=typo.key")
    assert "typo.key" in lab.fails("reload", "web")
    lab.write("rules", rules)
    lab.ok("knock", "127.0.0.1", PORT, "--key", kept)
    kept.unlink()
    assert "lock out" in lab.fails("reload", "web", env={"SSH_CONNECTION": f"127.0.0.1 1 127.0.0.1 {PORT}"})


def test_update_changes_its_sets_and_nothing_else(lab, etc):
    hosts = etc("hosts", "127.0.0.3 home.test\n")
    etc("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")
    etc("alfwrapper/sets/home.set", "[Set]\nHost=home.test\n")
    office = etc("alfwrapper/sets/office.set", "[Set]\nAddress=127.0.0.4\n")
    lab.ok("update", "home")
    lab.write("list", "127.0.0.5\n")
    lab.serve("--rules", lab.write("rules", "Allow=@home @office\nAllowFile=list\nInterface=lo"))
    lab.write("rules", "Allow=@home @office 127.0.1.1\nAllowFile=list\nDryRun=yes")
    lab.write("list", "127.0.1.2\n")
    office.write_text("[Set]\nAddress=127.0.1.3\n")
    etc("alfwrapper/sets/home.set", "[Set]\nHost=localhost\nAddress=127.0.1.4\n")
    for address in ("127.0.0.6", "127.0.0.7"):
        hosts.write_text(f"{address} home.test\n127.0.0.1 localhost\n")
        assert "reloaded" in lab.ok("update", "home")
        assert all(map(served, (address, "127.0.0.4", "127.0.0.5")))
        assert all(map(dropped, ("127.0.1.1", "127.0.1.2", "127.0.1.3", "127.0.1.4")))
        assert sum("has changed since" in problem for problem in lab.status()["problems"]) == 4
    assert "reloaded" not in lab.ok("update", "home")


def test_outgoing_rules_are_not_lost_and_their_dry_run_leaves_the_incoming_ones(lab):
    upstream(lab, 5432)
    rules = f"{CLOSED}\nConnectAllow=127.0.0.5"
    program = Program(lab, "run", "--name", "web", "--rules", lab.write("rules", rules))
    program.listen(PORT)

    def is_enforced():
        return dropped(STRANGERS[0]), program.ask("tcp", "127.0.0.6", 5432) != "ping"

    for text, cause in ((CLOSED, "connect anywhere"), (f"{rules}\nDryRun=outgoing", "dry run")):
        lab.write("rules", text)
        assert cause in lab.fails("reload", "web") and is_enforced() == (True, True)
    for direction, expected in (("outgoing", (True, False)), ("incoming", (False, True))):
        lab.write("rules", f"{rules}\nDryRun={direction}")
        lab.ok("reload", "web", "--force")
        assert is_enforced() == expected
        assert lab.run("explain", "127.0.0.6", "--outgoing", "--port", 5432, "--name", "web").returncode == expected[1]
    lab.write("rules", f"{CLOSED}\nConnectAllow=any")
    lab.ok("reload", "web")
    assert is_enforced() == (True, False) and served(FRIEND)


@pytest.mark.parametrize(
    ("earlier", "flags", "expected"),
    [
        ("ConnectAllow=::1", "Allow=::2", "ConnectAllow=::1 Allow=::2"),
        ("Allow=::2 ConnectAllow=::1", "ConnectDeny=::3", "Allow=::2 ConnectDeny=::3"),
        ("Allow=::2", "ConnectAllow=::1 DryRun=yes", "Allow=::2 ConnectAllow=::1 DryRun=outgoing"),
        ("ConnectAllow=::1", "Allow=::2 DryRun=yes", "ConnectAllow=::1 Allow=::2 DryRun=incoming"),
        ("ConnectAllow=::1 DryRun=yes", "Allow=::2", "ConnectAllow=::1 Allow=::2 DryRun=outgoing"),
        ("Allow=::2 ConnectAllow=::1 DryRun=outgoing", "ConnectAllow=::3", "Allow=::2 ConnectAllow=::3"),
        ("Allow=::2 DryRun=yes", "ConnectAllow=::1 DryRun=yes", "Allow=::2 ConnectAllow=::1 DryRun=yes"),
        ("Allow=::2 DryRun=yes", "Allow=::3", "Allow=::3"),
    ],
)
def test_protect_replaces_only_the_direction_that_it_is_given(earlier, flags, expected):
    added = Origin([tuple(word.split("=")) for word in flags.split()]).settings()
    entries, faults = rule_text.read("\n".join(["[X-Alfwrapper]", *earlier.split()]), "/alfwrapper.conf", None)
    text = rule_text.write(Editor(entries, [], False, False).apply(Edit(How.REPLACE, added), faults))
    assert text.split() == ["[X-Alfwrapper]", *expected.split()]


@pytest.mark.parametrize("rule", ["ConnectDeny=private", "ConnectAllow=192.0.2.1", "ConnectDeny=any"])
def test_advice_about_the_resolver_opens_the_resolver_and_changes_nothing_else(lab, etc, rule):
    lab.write("rules", rule)
    etc("resolv.conf.new", "nameserver 10.0.0.53\n").rename("/etc/resolv.conf")
    places = [(address, port) for address in ("10.0.0.53", "10.0.0.9", "192.0.2.1", "192.0.2.9") for port in (53, 80)]

    def reached():
        policy = Origin([("--rules", str(lab.folder / "rules"))]).read()
        return {
            (host, port) for host, port in places if verdict.outgoing(policy, parse_address(host), port + UDP).passes
        }

    before, advice = reached(), lab.run("check", "--rules", "rules").stderr.partition(" add ")[2]
    lab.write("rules", "\n".join([rule, *advice.split(" and ")]))
    assert reached() - before == {("10.0.0.53", 53)} and before < reached()


def closing_files(draw):
    """Rules that close the TCP port in one of many ways, with the files that they name."""
    closers = [
        f"Allow={FRIEND}/32 2001:db8::2/128",
        "Allow=127.0.0.0/24 \\\n  2001:db8::/64",
        "AllowFile=allowed",
        "Allow=@office",
        f"Deny=any\nTrust={FRIEND}",
        "Deny=0.0.0.0/0\nDeny=::/0",
        "DenyFile=everyone",
        "Allow=any\nInterface=eth9",
        "MAC=02:00:00:00:00:01\nDeny=10.0.0.2\nAllow=any",
        "KnockSourcePorts=7001,9001",
    ]
    for closer in closers:
        closed = [closer, *draw.sample(["Rate=900/s", "Deny=10.0.0.0/8", "Trust=127.0.0.9", "DenyFile=denied"], 2)]
        draw.shuffle(closed)
        layout = draw.choice(
            [
                ["[X-Alfwrapper]", *closed, UDP_SECTION, "Allow=any"],
                ["Allow=any", TCP_SECTION, *closed],
                [TCP_SECTION, *closed],
            ]
        )
        yield {
            "rules": "\n".join([*layout, ""]),
            "allowed": f"{FRIEND}\n127.0.1.0/24\n2001:db8:1::/48\n",
            "denied": "10.1.0.0/16\n10.2.0.1\n",
            "everyone": "0.0.0.0/0\n::/0\n",
            "office.set": f"[Set]\nAddress={FRIEND}/32\nFile=allowed\n",
        }


def damaged(files):
    """Each way to delete, empty or comment out a line of a file that is in use, or to cut one short."""
    used = f"rules {files['rules'].replace('@office', 'office.set allowed')}"
    for name, text in (each for each in files.items() if each[0] in used):
        lines = text.splitlines(keepends=True)
        for at, line in enumerate(lines):
            for other in ("", f"#{line}", f"{line.partition('=')[0]}=\n" if "=" in line else "\n"):
                yield name, "".join([*lines[:at], other, *lines[at + 1 :]])
        yield from ((name, text[:length]) for length in range(len(text)))


def test_no_lost_line_and_no_cut_opens_a_closed_port(lab, etc):
    """Every case is judged for a restart. A sample also goes through a real reload and update, with real packets."""
    draw, strangers, outcomes = random.Random(22), list(map(parse_address, STRANGERS)), set()
    for files in closing_files(draw):
        paths = {name: etc(f"alfwrapper/sets/{name}", text) for name, text in files.items()}
        origin, cases = Origin([("--rules", str(paths["rules"]))]), list(damaged(files))
        shutil.rmtree(COPIES, ignore_errors=True)
        last_good.remember(origin.read(), UNIT)
        service, sample = lab.serve("--rules", paths["rules"]), draw.sample(cases, 2) + draw.sample(cases[:24], 3)
        for name, text in cases:
            paths[name].write_text(text)
            with collected_warnings():
                policy = last_good.read(origin, UNIT, slots={PORT, PORT + UDP})
            section = policy.section(PORT)
            assert section.macs or not any(judge.under(policy, {}, each, PORT, "lo").passes for each in strangers), text
            for caution in (Caution.UNATTENDED, Caution.RELOADED) * ((name, text) in sample):
                try:
                    reload_together(running.find_all("web"), caution)
                    outcomes.add((caution, "applied"))
                except Error:
                    outcomes.add((caution, "refused"))
                assert all(map(dropped, STRANGERS)), (name, text)
            paths[name].write_text(files[name])
            if (name, text) in sample:
                reload_together(running.find_all("web"), Caution.FORCED)
        assert served(FRIEND) or any(word in files["rules"] for word in ("/0", "everyone", "eth9", "MAC", "Knock"))
        service.stop()
    assert {(Caution.RELOADED, "applied"), (Caution.RELOADED, "refused"), (Caution.UNATTENDED, "applied")} <= outcomes
