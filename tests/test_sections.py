"""Different rules for different ports, Trust=, and rules in a service's unit."""

import pytest
from lab import PORT, dropped, served
from own_ports import Program

FRIEND, ADMIN, STRANGER = "127.0.0.2", "127.0.0.3", "127.0.0.4"
HOOK = "[Service]\nExecStartPre=+alfwrapper attach --unit %n\nExecStart=/bin/server\n"


def admitted(port, udp=False):
    return [source for source in (FRIEND, ADMIN, STRANGER) if not dropped(source, port, udp)]


def start(lab, target, *rules, ports=(8080, 9090)):
    if target == "cgroup":
        return Program(lab, "run", "--name", "web", *rules).listen(*ports)
    listens = [word for port in ports for word in ("--listen", port, "--listen", f"udp:{port}")]
    return lab.start("run", "--name", "web", *listens, *rules, "--")


@pytest.mark.parametrize("target", ["cgroup", "socket"])
def test_section_replaces_the_plain_one_on_its_ports(lab, target):
    rules = lab.write("rules", f"Allow={FRIEND}\n[X-Alfwrapper 9090:udp]\nAllow={ADMIN}\n")
    start(lab, target, "--rules", rules)
    assert [admitted(8080), admitted(9090), admitted(9090, udp=True)] == [[FRIEND], [FRIEND], [ADMIN]]
    lab.write("rules", f"[X-Alfwrapper 9000-9100]\nAllow={ADMIN}\n")
    assert "open a closed port" in lab.fails("reload", "web")
    lab.ok("reload", "web", "--force")
    assert [admitted(8080), admitted(9090)] == [[FRIEND, ADMIN, STRANGER], [ADMIN]]


@pytest.mark.parametrize("target", ["cgroup", "socket"])
def test_each_section_has_its_own_knocks_and_rate(lab, target):
    rules = ["--port", 8080, "--knock-key", lab.key("one"), "--port", 9090, "--knock", "7000,9000,8000"]
    start(
        lab,
        target,
        *rules,
        "--port",
        7070,
        "--rate",
        "1/h",
        "--port",
        6060,
        "--rate",
        "2/h",
        ports=(6060, 7070, 8080, 9090),
    )
    assert [dropped("::1", port) for port in (7070, 7070, 6060, 6060, 6060)] == [False, True, False, False, True]
    lab.ok("knock", "::1", 8080, "--key", "one.key")
    assert dropped("::1", 9090)
    lab.ok("knock", "127.0.0.1", 9090, "--sequence", "7000,9000,8000")
    assert dropped("127.0.0.1", 8080)


@pytest.mark.parametrize("target", ["cgroup", "socket"])
def test_trust_beats_every_stock_rule_and_closes_nothing(lab, target):
    lab.write("feed", f"{FRIEND}\n{ADMIN}\n")
    rules = lab.write("rules", "Trust=127.0.0.0/31 127.0.0.2/32\nDenyFile=feed\nRate=100/h")
    start(lab, target, "--rules", rules, "--interface", "lo", "--knock-key", lab.key(), ports=[PORT])
    assert admitted(PORT) == [FRIEND]
    lab.ok("deny", "web", "127.0.0.0/8", FRIEND)
    assert all(served(FRIEND, udp=True) for _ in range(120))
    other = lab.serve("--trust", FRIEND, "--deny", ADMIN, "--deny", FRIEND, port=5000, name="other")
    assert admitted(5000) == [FRIEND, STRANGER] and ADMIN not in other.peers()


def test_trusted_interface_or_trusted_address(lab):
    vpn, lan = lab.neighbour("wg0"), lab.neighbour("lan0", 2)
    lab.serve("--allow", "10.2.0.2", "--trust-interface", "wg0", "--deny", "10.1.0.0/24")
    with vpn.entered():
        assert served("10.1.0.3", to="10.1.0.1")
    with lan.entered():
        assert served("10.2.0.2", to="10.2.0.1") and dropped("10.2.0.3", to="10.2.0.1")


def test_check_warns_of_a_list_that_overrides_an_allow_and_its_advice_works(lab):
    lab.write("feed", "198.51.100.7\n10.9.0.0/16\n")
    rules = ("--allow", "198.51.100.0/24", "--deny-file", "feed")
    said = lab.run("check", *rules).stderr
    assert "feed:1: 198.51.100.7 overrides part of --allow 198.51.100.0/24" in said and "Trust=" in said
    assert lab.run("check", *rules, "--trust", "198.51.100.0/24,private").stderr == ""
    assert lab.run("explain", "203.0.113.1", "--deny-file", "feed", "--trust", "private").returncode == 0
    assert "keeps nobody out" in lab.run("check", "--trust", "private").stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HOOK + "[X-Alfwrapper http]\nAllow=::1", ":4: [X-Alfwrapper http]: a port is a number"),
        (HOOK + "[X-Alfwrapper:80]\nAllow=::1", ":4: unknown section"),
        (HOOK + "[X-Alfwrapper 80]\nAllow=::1\n[X-Alfwrapper 70-90:tcp]\nAllow=::2",
         ":7: the section for port 70-90:tcp: it overlaps"),
        (HOOK + "[X-Alfwrapper 80]\nConnectAllow=::1", "hold for the whole service"),
        (HOOK + "[X-Alfwrapper]\nDryRun=yes\n[X-Alfwrapper 80]\nAllow=::1",
         ":5: DryRun=yes: this holds for its own section"),
        (HOOK + "[X-Alfwrapper]\nKnock=7000,9000\n[X-Alfwrapper 80]\nKnock=1000,3000", "one section only"),
        (HOOK + "[X-Alfwrapper]\nFilter=subnets.c", "cannot cover a whole service"),
        (HOOK + "ExecStartPre=\n[X-Alfwrapper]\nAllow=::1", ":4: nothing attaches the rules"),
        (HOOK.replace("Pre", "Post") + "[X-Alfwrapper]\nAllow=::1", "add Requires=alfwrapper@%n.service and After="),
        (HOOK.replace("+", "-+") + "[X-Alfwrapper]\nAllow=::1", "remove the -"),
        (HOOK.replace("%n", "%N") + "[X-Alfwrapper]\nAllow=::1", "another unit"),
        (HOOK.replace("+", "") + "User=www-data\n[X-Alfwrapper]\nAllow=::1", "with the plus"),
    ],
)  # fmt: skip
def test_service_that_would_lose_a_rule_is_an_error(lab, text, message):
    lab.write("web.service", text)
    assert message in lab.fails("check", "--unit", "./web.service", user=1234)


def test_same_ports_are_one_section_however_they_are_written(lab):
    lab.write("web.service", HOOK + "[X-Alfwrapper 443 80]\nAllow=::1\n[X-Alfwrapper]\nAllow=::3")
    lab.write("web.service.d/more.conf", "[X-Alfwrapper 80:udp,80:tcp  443]\nAllow=\nAllow=::2")
    assert lab.ok("check", "--unit", "./web.service") == "[80 443] Allow=::2\nAllow=::3\nok\n"


def test_port_flag_between_rules_is_refused_as_unclear(lab):
    for words in (["--allow", "::1", "--port", 80, "--rate", "1/s"], ["--port", 80, "--allow", "::1", "--port", 81]):
        assert "unclear which rules" in lab.fails("run", *words, "--", "true")


def test_trust_that_a_section_lacks_is_pointed_out(lab):
    rules = lab.write("rules", f"Allow=127.0.0.2\nTrust=127.0.0.9\n[X-Alfwrapper {PORT}]\nAllow=127.0.0.0/24")
    assert f"Trust=127.0.0.9 does not hold on port {PORT}" in lab.run("check", "--rules", rules).stderr
    Program(lab, "run", "--name", "web", "--rules", rules).listen(PORT, PORT + 1)
    assert f"on all ports but {PORT}, so this deny has no effect there" in lab.run("deny", "web", "127.0.0.9").stderr
    assert dropped("127.0.0.9") and served("127.0.0.9", PORT + 1)
