"""How `protect` changes the rules that it wrote before: replacing, --add, --remove, and files that name targets."""

import shlex

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from alfwrapper import cli
from alfwrapper.addresses.prefixes import parse_address
from alfwrapper.cli import protect
from alfwrapper.control.protect import base, edit_checks, target_files
from alfwrapper.enforce import judge
from alfwrapper.errors import Error, collected_warnings
from alfwrapper.rules import building, items
from alfwrapper.systemd import kept_files, unit_syntax
from alfwrapper.systemd.units import Unit

PLAIN = "[X-Alfwrapper]\n"


def section(ports):
    return f"[X-Alfwrapper {ports}]\n"


class Files(base.Protected):
    """A service's files, which are all that decides what its new rules are."""

    def __init__(self, folder, written, own=""):
        self._unit, self._drop_in = folder / "web.service", folder / "web.service.d/alfwrapper.conf"
        self._unit.write_text(f"[Service]\nExecStart=/bin/true\n{own}")
        self._drop_in.parent.mkdir(exist_ok=True)
        self._drop_in.write_text(written)
        super().__init__("web.service", [str(self._drop_in)])

    def read_texts(self):
        texts = {self.paths[0]: self._drop_in.read_text()}
        return texts, texts

    def read_unit(self):
        return Unit(str(self._unit), user=False)

    def judged(self):
        self.text = self.rule_sections(self.read_unit())
        return base.judge(base.with_drop_in(self.read_unit(), self.paths[0], self.text))

    def activate(self, texts):
        raise AssertionError("these tests write nothing")

    def after(self, words):
        [self.edit] = protect._edits(cli.parser_for("protect").parse_args(["--machine", *shlex.split(words)])).values()
        earlier = set(items.of(self.written_rules()))
        self.policy = self.judged()
        edit_checks.require_effect(self.edit, earlier, self.policy)
        return self.text.replace("\n\n", "\n").lstrip()


@pytest.fixture
def after(tmp_path):
    return lambda written, words, own="": Files(tmp_path, written, own).after(words)


@pytest.mark.parametrize(
    ("earlier", "words", "expected"),
    [
        ("Allow=10.0.0.1", "--allow 10.0.0.2", "Allow=10.0.0.2"),
        ("Allow=10.0.0.1", "--add --allow 10.0.0.2,10.0.0.1/32", "Allow=10.0.0.1|Allow=10.0.0.2"),
        ("Allow=10.0.0.1, PRIVATE", "--add --allow private", "Allow=10.0.0.1, PRIVATE"),
        ("Allow=::1|Rate=5/s", "--add --rate 9/s", "Allow=::1|Rate=9/s"),
        (
            "Allow=private|Deny=10.0.0.1 10.0.0.2",
            "--add --allow 10.0.0.1",
            "Allow=private|Deny=10.0.0.2|Allow=10.0.0.1",
        ),
        ("Deny=any", "--add --allow any", "Allow=any"),
        ("Deny=any", "--add --knock 7000,9000,8000", "Knock=7000,9000,8000"),
        ("Deny=::2", "--add --allow ::1 --allow any", "Deny=::2|Allow=::1|Allow=any"),
        ("Allow=10.0.0.1,2001:DB8:0::1 localhost", "--remove --allow 2001:db8::1", "Allow=localhost 10.0.0.1"),
        ("Allow=10.0.0.0 255.0.0.0|Allow=::1", "--remove --allow 10.0.0.0/8", "Allow=::1"),
        ("Allow=::1|AllowFile=/gone%%", "--remove --allow-file /gone%", "Allow=::1"),
        ("Allow=::1 @gone", "--remove --allow @gone", "Allow=::1"),
        ("Allow=::1", "--remove --allow ::2", "Allow=::1"),
        ("Allow=::1", "--remove --allow ::1", "Deny=any"),
        ("Allow=::1|Rate=5/s", "--remove --allow ::1", "Rate=5/s|Deny=any"),
        ("ConnectAllow=::1 port 80 443", "--remove --connect-allow '::1 port 80'", "ConnectAllow=::1 port 443"),
        ("ConnectAllow=::1", "--remove --connect-allow ::1", "ConnectDeny=any"),
        ("Allow=::1|DryRun=yes", "--add --allow ::2", "Allow=::1|Allow=::2|DryRun=yes"),
        ("Allow=::1|DryRun=yes", "--add --connect-allow any", "Allow=::1|ConnectAllow=any|DryRun=incoming"),
        ("Allow=::1|DryRun=yes", "--remove --dry-run", "Allow=::1"),
        ("Allow=::1", "--add --dry-run", "Allow=::1|DryRun=yes"),
        ("# Ann|Allow=::1 ::2 # at home|; Bo|Allow=::3", "--remove --allow ::2,::3", "# Ann|Allow=::1 # at home"),
        ("Deny=::1|Log=no", "--connect-allow any --log", "Deny=::1|ConnectAllow=any|Log=yes"),
        ("Allow=::1|Log=yes", "--add --reject", "Allow=::1|Log=yes|Reject=yes"),
        ("Allow=::1|Log=yes", "--remove --log", "Allow=::1"),
        ("Alow=::1", "--allow ::2", "Allow=::2"),
        ("Allow ::1|Deny=%z|Rate=fast", "--allow ::2", "Allow=::2"),
        ("Allow=::1|ConectAllow=::1", "--connect-allow any", "Allow=::1|ConnectAllow=any"),
    ],
)
def test_the_plain_section_becomes(after, earlier, words, expected):
    assert after(PLAIN + earlier.replace("|", "\n") + "\n", words) == PLAIN + expected.replace("|", "\n") + "\n"


@pytest.mark.parametrize(
    ("earlier", "words", "cause"),
    [
        ("Deny=::2", "--add --allow ::1", "add --allow any to keep them, or --deny any"),
        ("Allow=::1", "--add --allow 10.0.0.0/33", "--allow 10.0.0.0/33: an IPv4 prefix"),
        ("Allow=::1", "--add --rate fast", "--rate fast: write a rate"),
        ("Allow=::1", "--add --allow ''", "the value is empty"),
        ("Allow=::1|Trust=private", "--add --deny 10.0.0.1", "would have no effect"),
        ("Allow=private", "--remove --allow 10.0.0.1", "use --add --deny 10.0.0.1"),
        ("Allow=::1|Rate=5/s", "--remove --rate 6/s", "the rule is Rate=5/s"),
        ("Allow=::1|[X-Alfwrapper 80]|Allow=::2", "--remove --allow ::2", "add --port '80'"),
        ("Allow=any|[X-Alfwrapper 80]|Allow=::2", "--remove --port 80", "would be open to everyone"),
        ("Deny=::2", "--remove --deny ::2", "--undo"),
        ("Allow=any|Dny=::2", "--add --allow ::1", "conf:3: unknown key Dny="),
        ("Allow=any|Dny=::2", "--port 80 --allow ::1", "conf:3: unknown key Dny="),
        ("Allow=::1|ConectAllow=::1", "--allow ::2", "conf:3: unknown key ConectAllow="),
        ("Allow=::1|[X-Alfwraper 80]|Allow=::2", "--allow ::3", "conf:3: unknown section"),
    ],
)
def test_an_edit_that_would_not_do_what_it_says_is_refused(after, earlier, words, cause):
    with pytest.raises(Error) as raised:
        after(PLAIN + earlier.replace("|", "\n") + "\n", words)
    assert cause in str(raised.value)


def test_new_rules_replace_only_their_own_section(after):
    plain, web = PLAIN + "Allow=::2\n", section("80 443") + "Allow=any\n"
    assert after(plain + web, "--allow ::1") == f"{PLAIN}Allow=::1\n{web}"
    assert after(plain + web, "--port 443,80 --allow ::1") == f"{plain}{section('80 443')}Allow=::1\n"
    misspelt = plain + web.replace("wrapper", "wraper")
    assert after(misspelt, "--port 443,80 --allow ::1") == f"{plain}{section('80 443')}Allow=::1\n"


def test_outgoing_rules_beside_a_port_do_not_open_the_other_ports(after):
    earlier, words = PLAIN + "Allow=private\nConnectAllow=10.0.0.1\n", "--port 80 --allow any --connect-allow 10.0.0.2"
    assert after(earlier, words) == f"{PLAIN}Allow=private\nConnectAllow=10.0.0.2\n{section(80)}Allow=any\n"
    assert "ConnectAllow=10.0.0.2\nDryRun=outgoing\n[" in after(earlier, f"{words} --dry-run")


def test_a_port_that_gets_its_own_section_keeps_its_clients(after):
    plain = PLAIN + "Allow=::1\n"
    assert after(plain, "--add --port 80 --allow ::2") == f"{plain}{section(80)}Allow=::1\nAllow=::2\n"
    assert after(plain, "--add --port 80 --allow ::1") == plain
    both = section("80 443") + "Allow=::1\n"
    assert after(both, "--add --port 80 --allow ::2") == f"{section(443)}Allow=::1\n{section(80)}Allow=::1\nAllow=::2\n"
    assert after(plain + both, "--remove --port 80") == f"{plain}{section(443)}Allow=::1\n"
    assert after(plain + both, "--remove --port 80,443") == plain


def test_the_units_own_rules_are_neither_copied_nor_removed_nor_brought_back(after, tmp_path):
    own = PLAIN + "Allow=::1\n"
    assert after(PLAIN + "Allow=::2\n", "--remove --allow ::2", own) == ""
    with pytest.raises(Error, match=r"web\.service:4: `protect` did not write Allow=::1"):
        after(PLAIN + "Allow=::2\n", "--remove --allow ::1", own)
    assert after(PLAIN + "Allow=\nAllow=::2\n", "--allow ::3", own) == f"{PLAIN}Allow=\nAllow=::3\n"
    (tmp_path / "backup").write_text("[Target machine]\nAllow=::1 ::2\n")
    assert after(section(80) + "Allow=any\n", f"--rules {tmp_path}/backup", own) == f"{PLAIN}Allow=::2\n"


def test_removing_a_client_whom_another_rule_admits_says_so(after):
    with collected_warnings() as warnings:
        assert after(PLAIN + "Allow=private 10.0.0.1\n", "--remove --allow 10.0.0.1") == PLAIN + "Allow=private\n"
    assert "use --add --deny 10.0.0.1" in warnings[0]


def test_adding_a_client_whom_a_list_denies_is_refused_with_advice_that_works(after, tmp_path):
    (tmp_path / "feed").write_text("192.0.2.7\n")
    earlier = f"{PLAIN}Allow=any\nDenyFile={tmp_path}/feed\n"
    with pytest.raises(Error, match="use --trust"):
        after(earlier, "--add --allow 192.0.2.7")
    assert after(earlier, "--add --trust 192.0.2.7") == f"{earlier}Trust=192.0.2.7\n"


def test_an_empty_allow_in_a_rules_file_opens_nothing(after, tmp_path):
    (tmp_path / "rules").write_text("Allow=\nDeny=::2\n")
    with pytest.raises(Error, match="rules:1: with Allow= empty"):
        after("", f"--rules {tmp_path}/rules")


class MachineFile(Files):
    def read_unit(self):
        return None

    def judged(self):
        self.name = "machine"
        self.text = self.rule_sections()
        return building.build(kept_files.settings_in(self.text or PLAIN, self.paths[0]), False, "", machine=True)


@pytest.mark.parametrize(
    ("earlier", "words", "expected"),
    [
        ("", "--discovery", f"{PLAIN}Discovery=yes\n"),
        ("Discovery=yes", "--add --port 80 --allow any", f"{PLAIN}Discovery=yes\n{section(80)}Allow=any\n"),
        (f"{section(80)}Allow=::1", "--remove --port 80 --allow ::1", ""),
        (f"{section(80)}Allow=::1", "--remove --port 80", ""),
        ("Allow=::1", "--remove --allow ::1", ""),
    ],
)
def test_the_machines_rules_become(tmp_path, earlier, words, expected):
    assert MachineFile(tmp_path, f"{PLAIN}{earlier}\n").after(words) == expected


@pytest.mark.parametrize("rule", ["DryRun=yes", "Discovery=yes", "Log=yes", "Deny=::2"])
def test_the_machine_takes_back_what_show_prints_for_it(tmp_path, rule):
    shown = f"{PLAIN}{rule}\n{section(80)}Allow=::1\n"
    (tmp_path / "backup").write_text(f"[Target machine]\n{shown}")
    assert MachineFile(tmp_path, f"{PLAIN}Allow=::3\n").after(f"--rules {tmp_path}/backup") == shown


CLIENTS, PORTS = ["10.0.0.1", "10.0.0.2", "::2"], {"": (80, 443, 22), "80": (80,), "80,443": (80, 443), "443": (443,)}


@given(st.lists(st.tuples(st.booleans(), st.sampled_from([*PORTS]), st.sampled_from(CLIENTS)), max_size=6))
def test_adding_and_removing_a_client_changes_nothing_for_any_other(tmp_path, steps):
    def admitted(policy):
        pairs = ((client, port) for client in CLIENTS for port in PORTS[""])
        return {pair for pair in pairs if judge.under(policy, {}, parse_address(pair[0]), pair[1]).passes}

    text, before = f"{PLAIN}Allow={CLIENTS[0]}\n", {(CLIENTS[0], port) for port in PORTS[""]}
    for adds, ports, client in steps:
        assume(adds or ports or f"Allow={client}" not in text.partition("[X-Alfwrapper ")[2])
        files, words = Files(tmp_path, text), f"--port {ports} --allow {client}" if ports else f"--allow {client}"
        with collected_warnings():
            text = files.after(f"{'--add' if adds else '--remove'} {words}")
        now, asked = admitted(files.policy), {(client, port) for port in PORTS[ports]}
        wanted = asked if ports else {(client, 22)}
        assert now ^ before <= asked and (before | wanted <= now if adds else now <= before - wanted)
        before = now


TWO = f"[Target web.service]\n{PLAIN}Allow=::1\n\n[Target machine]\n{section(80)}Allow=any\n"


@pytest.mark.parametrize(
    "text",
    [TWO, "\ufeff" + TWO.replace("\n", " \r\n"), TWO.replace("[Target m", "  [ target  m").replace("e]", "e] # a")],
)
def test_each_target_of_a_file_has_its_own_rules(tmp_path, text):
    (tmp_path / "all").write_bytes(text.encode())
    found = {name: list(map(str, items.of(rules))) for name, rules in target_files.read(f"{tmp_path}/all").items()}
    assert found == {"web.service": ["Allow=::1"], "machine": ["[80] Allow=any"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TWO.replace("[Target m", "# [Target m"), "all:5: this target is commented out"),
        (TWO.replace("[Target m", "[Targt m"), "all:5: [Targt machine]: write [Target NAME]"),
        (TWO.replace("[Target machine]\n", "").replace(" 80", ""), "all:5: the target has this section already"),
        (TWO.replace("machine", "web.service"), "all:5: [Target web.service] stands twice"),
        (TWO.replace("machine", "../x.service"), "all:5: [Target ../x.service]: a target is"),
        (TWO.replace("machine", "container:../x"), "not a container's name"),
        (TWO.replace("Allow=any", "Alow=any"), "all:7: unknown key Alow="),
        (TWO.replace("Allow=::1", ""), "all:1: web.service has no rules"),
        ("Allow=any\n" + TWO, "all:1: this is for no target"),
        ("Allow=any\n", "all names no target"),
    ],
)
def test_a_damaged_file_of_targets_is_refused(lab, text, cause):
    lab.write("all", text)
    assert cause in lab.fails("protect", "--rules", "all")


def test_a_target_is_parsed_without_the_lines_before_it():
    lines = unit_syntax.parse("# a\nAllow=::1", "all", unit_syntax.SECTION, first_line=10**15)
    assert [line.number for line in lines] == [10**15 + 1]


def test_other_verbs_take_the_rules_of_one_target_and_never_mix_those_of_two(lab):
    assert lab.ok("check", "--rules", lab.write("one", TWO.partition("\n\n")[0])) == "Allow=::1\nok\n"
    assert "all:5: this file has the rules of several targets" in lab.fails("check", "--rules", lab.write("all", TWO))
