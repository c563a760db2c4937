"""`check` and `explain`, as a user with no privilege."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alfwrapper.addresses import values
from alfwrapper.errors import Error
from alfwrapper.systemd import unit_syntax

HEAD = "[Socket]\nListenStream=8080\nExecStartPost=+alfwrapper attach --unit %n\n"
OURS = "[X-Alfwrapper]\n"
COMPANION = "Requires=alfwrapper@%n.service\nAfter=alfwrapper@%n.service"


def explain(lab, address, *words):
    done = lab.run("explain", address, *words, user=1234)
    assert not done.stderr
    return done.returncode, done.stdout


def test_drop_ins_add_up_reset_and_name_their_line(lab):
    lab.write("web.socket", HEAD + OURS + "Allow=10.0.0.0/8 \\\n# a comment inside\n  192.0.2.1\nDeny=10.1.0.0/16\n")
    lab.write("web.socket.d/20-more.conf", OURS + "; the lab\nDeny = 10.2.0.0/16\r\nAllowFile='partners.txt'\n")
    lab.write("web.socket.d/10-reset.conf", OURS + "Deny=\n")
    lab.write("web.socket.d/30-off.conf.disabled", OURS + "Allow=any\n")
    lab.write("web.socket.d/partners.txt", "# partners\n198.51.100.0/24\n10.2.3.0/24\n")
    for address, status, place in (
        ("192.0.2.1", 0, "web.socket:5: Allow="),
        ("10.1.0.1", 0, "web.socket:5: Allow="),
        ("::ffff:10.2.0.1", 1, "20-more.conf:3: Deny="),
        ("10.2.3.4", 0, "partners.txt:3: 10.2.3.0/24"),
        ("192.0.2.2", 1, "the default"),
    ):
        result = explain(lab, address, "--unit", "./web.socket")
        assert result[0] == status and place in result[1]
    assert "(2 entries)" in lab.ok("check", "--unit", "./web.socket", user=1234)


def test_templates_take_their_instance_and_every_kind_of_drop_in(lab):
    lab.write("a-b@.socket", HEAD + OURS + "AllowFile=%i.txt\n")
    lab.write("lab.txt", "10.0.0.0/8")
    for number, folder in enumerate(("a-b@lab.socket.d", "a-b@.socket.d", "a-.socket.d", "socket.d")):
        lab.write(f"{folder}/{number}.conf", f"{OURS}Deny=10.0.0.{number}")
    lab.write("a-b@.socket.d/0.conf", f"{OURS}Deny=10.0.0.4")  # The instance's file of this name wins.
    assert [explain(lab, f"10.0.0.{n}", "--unit", "./a-b@lab.socket")[0] for n in range(5)] == [1, 1, 1, 1, 0]
    assert "needs an instance" in lab.fails("check", "--unit", "./a-b@.socket")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD, ":1: no rules"),
        (HEAD + OURS + "Allow=any\nAllow=", ":1: no rules"),
        (HEAD + OURS + "Alow=any", ":5: unknown key Alow=; did you mean Allow=?"),
        (HEAD + OURS + "IPAddressDeny=any", "did you mean Deny=?"),
        (HEAD + OURS + "Allow=10.0.0.0/33", ":5: Allow=10.0.0.0/33: an IPv4 prefix is at most 32 bits long"),
        (HEAD + OURS + "Deny=10.0.0.1 ; 10.0.0.2", "a semicolon starts a comment"),
        (HEAD + OURS + "Deny=10.0.0.1\n10.0.0.2", ":6: write KEY=VALUE"),
        (HEAD + OURS + "Knock=7000,9000\nKnock=1000,3000", "only one"),
        (HEAD + OURS + "AllowFile=%z", "%z is not supported"),
        (HEAD + "Deny=10.0.0.1\n" + OURS + "Allow=any", ":4: Deny= does nothing here"),
        *((HEAD + f"[{name}]\nDeny=any\n" + OURS + "Allow=any", ":4: unknown section") for name in
          ("Alfwrapper", "X-Alfwraper", "X_Alfwrapper", "X-Aflwrapper")),
        (HEAD + "[X-Firewall]\nDeny=any\nExecStartPost=\n", ":1: no rules"),
        (HEAD + "ExecStartPost=\n" + OURS + "Allow=any", ":4: nothing attaches the rules"),
        (HEAD.replace("+", "-+") + OURS + "Allow=any", "remove the -"),
        (HEAD.replace("%n", "other.socket") + OURS + "Allow=any", "another unit"),
        (HEAD.replace("8080", "/run/web") + OURS + "Allow=any", "no IP socket"),
        (HEAD + "SocketProtocol=sctp\n" + OURS + "Allow=any", "plain TCP and UDP"),
        ((HEAD + OURS + "Allow=any").encode("utf-16"), "save it as UTF-8"),
    ],
)  # fmt: skip
def test_unit_that_would_lose_a_rule_is_an_error(lab, text, message):
    lab.write("web.socket", text)
    assert message in lab.fails("check", "--unit", "./web.socket", user=1234)


def test_service_may_read_the_rules_instead_of_a_hook(lab):
    lab.write("web.socket", "[Socket]\nListenStream=8080\n" + OURS + "Allow=localhost")
    assert "nothing attaches" in lab.fails("check", "--unit", "./web.socket")
    lab.write("web.service", "[Service]\nExecStart=alfwrapper run --rules %E/systemd/user/%N.socket -- server")
    lab.ok("check", "--unit", "./web.socket")
    for words, cause in (("%h/old/web.socket", "other rules"), ("%E/systemd/user/web.socket --dry-run", "flags here")):
        lab.write("web.service", f"[Service]\nExecStart=alfwrapper run --rules {words} -- server")
        assert cause in lab.fails("check", "--unit", "./web.socket")


@pytest.mark.parametrize(
    "hook", ["+sh -c '{} || true'", "/bin/true ; -{}", "/bin/echo {}", "+{} --dry-run", "+bin/{}", "+/bin/true # {}"]
)
def test_hook_that_may_attach_nothing_is_an_error(lab, hook):
    text = HEAD.replace("+alfwrapper attach --unit %n", hook.format("alfwrapper attach --unit %n"))
    lab.write("web.socket", text + OURS + "Allow=localhost")
    assert ":3: this may attach nothing" in lab.fails("check", "--unit", "./web.socket")


def test_rules_in_the_service_are_an_error(lab):
    lab.write("web.socket", HEAD + OURS + "Allow=localhost")
    lab.write("web.service", "[Service]\nExecStart=server")
    lab.ok("check", "--unit", "./web.socket")
    lab.write("web.service.d/rules.conf", OURS + "Deny=127.0.0.2")
    assert "rules.conf:2: Deny= does nothing in a service" in lab.fails("check", "--unit", "./web.socket")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("Requires=alfwrapper@%n.service", ":2: the service would start before its filter is on; add After="),
        ("After=alfwrapper@%n.service", ":2: the service would start without its filter; add Requires="),
        ("Wants=alfwrapper@%n.service\nAfter=alfwrapper@%n.service", "add Requires=alfwrapper@%n.service"),
        ("Requires=alfwrapper@%N.service\nAfter=alfwrapper@%N.service", ":2: alfwrapper@%N.service does not attach"),
        ("Requires=alfwrapper@%n\nAfter=alfwrapper@%n", "write alfwrapper@%n.service"),
        ("Requires=alfwraper@%n.service\nAfter=alfwraper@%n.service", "nothing attaches the rules; add Requires="),
        ("[Service]\nRequires=alfwrapper@%n.service\nAfter=alfwrapper@%n.service", "to [Unit]"),
        (f"{COMPANION}\nBindsTo=alfwrapper@%n.service", "never stays active"),
        ("After=alfwrapper@%n.service\nBindsTo=alfwrapper@%n.service", ":3: alfwrapper@.service never stays active"),
        (f"{COMPANION}\nAssertPathExists=%t/alfwrapper/filtered/%N", ":4: this is not the path"),
        ("AssertPathExists=%t/alfwrapper/filtered/%n", ":2: only alfwrapper@.service makes this path"),
        (f"{COMPANION}\n[Service]\nPrivateNetwork=yes", ":8: Interface= cannot be enforced with PrivateNetwork=yes"),
    ],
)
def test_service_that_would_not_get_its_companion_is_an_error(lab, lines, message):
    lab.write("web.service", f"[Unit]\n{lines}\n{OURS}Allow=::1\nInterface=lo\n")
    assert message in lab.fails("check", "--unit", "./web.service", user=1234)


def test_companion_can_be_named_among_other_units_and_is_never_cleared(lab):
    lines = "Requires=a.service alfwrapper@%n.service\nRequires=\nAfter=alfwrapper@%p@%i.service.service b.target"
    lab.write("web@.service", f"[Unit]\n{lines}\n{OURS}Allow=::1\n")
    for name in ("./web@.service", "./web@a.service"):
        assert lab.ok("check", "--unit", name, user=1234) == "Allow=::1\nok\n"
    lab.write("web.socket", f"[Unit]\n{COMPANION}\n{HEAD}{OURS}Allow=::1\n")
    assert "is for services" in lab.fails("check", "--unit", "./web.socket", user=1234)
    lab.write(name := "x" * 240 + ".service", f"[Unit]\n{COMPANION}\n{OURS}Allow=::1\n")
    assert "too long" in lab.fails("check", "--unit", f"./{name}", user=1234)


def test_check_warns_of_a_companion_that_a_start_can_skip(lab):
    for assertion, is_warned in (("", True), ("AssertPathExists=%t/alfwrapper/filtered/%n", False)):
        lab.write("web.service", f"[Unit]\n{COMPANION}\n{assertion}\n{OURS}Allow=::1\n")
        done = lab.run("check", "--unit", "./web.service")
        assert (done.returncode, "add AssertPathExists=" in done.stderr) == (0, is_warned)


def test_incoming_rules_are_too_late_in_a_service_for_one_connection(lab):
    lab.write("web.socket", "[Socket]\nListenStream=8080\nAccept=yes\n")
    lab.write("web@.service", f"[Unit]\n{COMPANION}\n{OURS}ConnectDeny=any\n")
    lab.ok("check", "--unit", "./web@.service")
    lab.write("web@.service.d/more.conf", f"{OURS}Allow=::1\n")
    assert "more.conf:2: web.socket has Accept=yes" in lab.fails("check", "--unit", "./web@.service")


def test_tie_goes_to_deny_and_interface_comes_first(lab):
    assert explain(lab, "10.0.0.1", "--deny", "10.0.0.0/8", "--allow", "private")[0] == 1
    rules = ("--allow", "any", "--interface", "wg0")
    assert [explain(lab, "::1", "--via", via, *rules)[0] for via in ("wg0", "eth0")] == [0, 1]
    assert "subject to --interface wg0" in explain(lab, "::1", *rules)[1]


def test_check_warns_when_a_deny_list_covers_private_or_loopback(lab):
    lab.write("feed", "198.51.100.0/24\n172.0.0.0/8\n127.0.0.5\n")
    warnings = lab.run("check", "--deny-file", "feed").stderr
    assert "feed:2: 172.0.0.0/8 denies private" in warnings and "feed:3: 127.0.0.5 denies loopback" in warnings
    assert not lab.run("check", "--allow-file", "feed").stderr


def test_times_are_read_as_systemd_writes_them():
    texts = ("30", "30s", "1.5 min", "1h 30min", "2min30s", "500ms")
    assert [values.duration(text) / 1e9 for text in texts] == [30, 30, 90, 5400, 150, 0.5]
    for text in ("", "0", "-1s", "1.2.3", "1 parsec", "1e3", "1000y"):
        with pytest.raises(ValueError):
            values.duration(text)


@given(st.lists(st.sampled_from([OURS, "[Socket]\n", "Deny=", "::1", "\\", "\n", "\r", "#", " ", "[", "]", "="])))
def test_unit_text_gives_known_keys_or_one_line(parts):
    try:
        lines = unit_syntax.parse("".join(parts), "u")
    except Error as error:
        assert str(error).startswith("u:") and "\n" not in str(error)
    else:
        assert all((line.key == "Deny") == (line.section == unit_syntax.SECTION) for line in lines if line.key)
