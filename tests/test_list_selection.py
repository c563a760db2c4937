"""A list is never widened by a guess, says how it was read, and can be read in part with Select= and Match=."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from test_lists import listed, refusal

from alfwrapper.addresses.lists import matches, parse_list, read_list
from alfwrapper.addresses.prefixes import parse_prefix
from alfwrapper.addresses.sets import definition, read_set

A, B, NET, SIX = "192.0.2.7", "198.51.100.9", "203.0.113.0/24", "2001:db8::/32"
SERVICES = json.dumps({"nets": [{"ip": NET, "use": "CDN"}, {"ip": B, "use": "VM"}], "v6": [{"ip": SIX, "use": "CDN"}]})


def read(text, **options):
    return parse_list(text.encode(), "list", **options)


@pytest.mark.parametrize(
    "comment",
    ["IPv4 and IPv6", "IPs to allow", "IP and mask", "hosts by length", "IP access list", "IP not used", "net to host"],
)
@pytest.mark.parametrize("note", ["rack 3", "build server"])
def test_prose_in_a_comment_does_not_change_a_list(comment, note):
    assert listed(read(f"# {comment}\n{A} {note}\n{B} {note}\n")) == {A, B}


@pytest.mark.parametrize(
    "text",
    [f"# IPv4, IPv6\n{A}, 3", f"ip,hosts_seen,v6\n{A},x,3", json.dumps({"ip": A, "ips": 3}), f"{A} do not remove"],
)
def test_a_stray_number_or_a_harmless_note_leaves_the_entry_alone(text):
    assert listed(read(text)) == {A}


@pytest.mark.parametrize(
    "text",
    [
        f"{A} room /3",
        f"ip,note\n{A},/3",
        f"ip,comment\n{A},255.0.0.0",
        f"# IPs to watch\n{A} {B} laptops",
        json.dumps({"ip": A, "packet": {"length": 20}}),
        json.dumps({"success": False, "ip": A}),
        f"{NET} yes;\n203.0.113.128/25 no;",
        f"{NET} 1;\n203.0.113.128/25 0;",
    ],
)
def test_what_could_only_be_read_by_a_guess_is_refused(text):
    assert refusal(read, text).startswith("list:")


def test_two_addresses_are_a_range_when_the_row_gives_the_matching_length():
    assert listed(read("203.0.113.0\t203.0.113.255\t24\t117\t-\t-\n")) == {NET}


@pytest.mark.parametrize(
    ("text", "column"),
    [
        (f"{A},31\n{B},31\n203.0.113.0,24\n", "column 2"),
        (f"{A},31\n" * 5000 + "203.0.113.0,24\n", "column 2"),
    ],
    ids=["lengths", "late length"],
)
def test_an_ignored_column_that_may_matter_is_named_in_a_warning(text, column):
    (warning,) = read(text).warnings
    assert f"ignored {column}" in warning


@pytest.mark.parametrize(
    ("text", "options", "description"),
    [
        (f"{A} a b\n", {}, "text, no header; used column 1; ignored the note"),
        (f"# ip\tscore\n{A}\t5\n", {}, "text, separated by tabs, header in a comment; used 'ip'; ignored 'score'"),
        (f"Title\nfrom;to\n{A};{A}\n", {}, "text, separated by semicolons, header on line 2; used 'from', 'to'"),
        (SERVICES, {}, "JSON; used 'ip'; ignored 'use'"),
        (SERVICES, {"select": "v6"}, "JSON, through Select=v6; used 'ip'; ignored 'use'"),
        (f"x={A}", {"match": "x=(.*)"}, "text, no header, through Match=x=(.*); used column 1"),
        (json.dumps({"ip": A, "\x1b\n": 1}), {}, "JSON; used 'ip'; ignored '\\x1b\\n'"),
    ],
)
def test_a_list_says_how_it_was_read(text, options, description):
    assert read(text, **options).description == description


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (SERVICES, {"select": "[nets, v6][] | [?use=='CDN'].ip"}, {NET, SIX}),
        (SERVICES, {"select": "nets[1]", "match": "for the text files of the set"}, {B}),
        (f"{A}\n", {"select": "for_the_json_files_of_the_set", "match": "."}, {A}),
        (f'{{"a": "{A}", "b": "{B}"}}\n{{"total": 1}}\n', {"select": "a"}, {A}),
        (json.dumps([["203.0.113.0", "203.0.113.255"]]), {"select": "[*].{start: @[0], end: @[1]}"}, {NET}),
        ("ip,bits,country\n192.0.2.0,25,FR\n203.0.113.0,24,DE\n", {"match": ",DE$"}, {NET}),
        (f"{A},{A},France\n203.0.113.0,203.0.113.255,Germany\n", {"match": "(.*),(.*),Germany"}, {NET}),
        (f"allow {A}; allow {SIX};\n# allow {B};\ndeny {NET};\n", {"match": "allow ([^;]+)"}, {A, SIX}),
        (f"a={A}\nb=203.0.113.0/255.255.255.0\n", {"match": "a=(.*)|b=(.*)"}, {A, NET}),
    ],
)
def test_select_and_match_take_a_part(text, options, expected):
    assert listed(read(text, **options)) == expected


def test_match_keeps_the_line_numbers():
    for match in "x", "(.*) x":
        assert read(f"# a\n{A} y\n\n{B} x\n", match=match).line_of(parse_prefix(B)[0]) == 4


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (SERVICES, {"select": "nets[?"}, "Select=nets[? fails"),
        (SERVICES, {"select": "abs(nets)"}, "Select=abs(nets) fails"),
        (SERVICES, {"select": "netz[].ip"}, "Select=netz[].ip lists no addresses"),
        (SERVICES, {"select": "nets[].use"}, "'CDN': not an IP address"),
        (SERVICES, {"match": "CDN"}, "Match= is for text"),
        (SERVICES[:-9], {"select": "nets"}, "cut short"),
        (json.dumps({"error": "quota", "ip": A}), {"select": "ip"}, "error reply"),
        (json.dumps({"message": "try later"}), {}, "lists no addresses"),
        ("message: try later\n", {}, "lists no addresses"),
        ("Error: try later\n", {"match": r"^(\S+).*"}, "'Error:': not an IP address"),
        (f"<!DOCTYPE html>\n{A}\n", {"match": r"([\d.]{7,})"}, "HTML page"),
        (f"{A}\n", {"match": "("}, "not a regular expression"),
        (f"{A}\n", {"match": "(.)(.)(.)"}, "more than two groups"),
        (f"x {A}\nx 192.0.2.300\n", {"match": "x (.*)"}, "list:2: '192.0.2.300'"),
        (f"x {A}\nx lab\n", {"match": "x (.*)"}, "list:2: 'lab'"),
    ],
)
def test_a_wrong_expression_or_reply_never_passes_for_an_empty_list(text, options, cause):
    assert cause in refusal(read, text, may_be_empty=True, **options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        *((text, {}) for text in ("", "# nothing today\n", "ip,note\n", "[]", '{"nets": []}')),
        (SERVICES, {"select": "nets[?use=='DNS'].ip"}),
        (f"{A} a\n", {"match": "(.*) b"}),
    ],
)
def test_an_empty_list_needs_may_be_empty(text, options):
    assert "MayBeEmpty=yes" in refusal(read, text, **options)
    assert len(read(text, may_be_empty=True, **options)) == 0


OTHER_FORMS = {
    "ipset": (f"create lab hash:net family inet\nadd lab {NET}\nadd lab {B}\n", {NET, B}),
    "RouterOS": (f"/ipv6 firewall address-list\nadd address={A} list=lab\nadd address={SIX} list=lab\n", {A, SIX}),
    "records": (f"Node AA\nExit {A}\nNode BB\nExit {B}\n", {A, B}),
}


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_the_lines_in_a_refusal_read_the_file(form, tmp_path, monkeypatch):
    content, expected = OTHER_FORMS[form]
    (tmp_path / "list").write_text(content)
    message = refusal(read_list, str(tmp_path / "list"))
    (tmp_path / "NAME.set").write_text(message.partition("/etc/alfwrapper/sets/NAME.set: ")[2].replace("  ", "\n"))
    monkeypatch.setattr(definition, "SYSTEM_FOLDER", str(tmp_path))
    assert listed(read_set("NAME")) == expected


@pytest.mark.parametrize(
    "text",
    [
        f"add lab {NET}\nadd lab 203.0.113.9 nomatch\n",
        f"set = {{ {NET} }} # was {A}\n",
        f"{NET}\nfileserver\n",
        f"allow:\n  - {A}\ndeny:\n  - {B}\n",
        f"Require ip {A}\nRequire not ip {B}\n",
        f"ip4:{A}\n-ip4:{B}\n",
        f"add address={A} list=lab\nadd address={B} list=spammers\n",
        f"add address={A} list=lab\nadd address={B} list=lab disabled=yes\n",
        f"add address={A} list=blocked\nadd address={B} list=blocked\n",
        f"host {A}\n# revoked\nhost {B}\n",
        f"host {A}\nexcept\nhost {B}\n",
        f"Your address is {A}\n",
        "route 192.0.2.0 255.255.255.0\n",
        "address,prefix_length\n192.0.2.0,24\nend of list\n",
        f"ip,gateway\n{A},{B}\nend of list\n",
        f"name,start,end\nlab,{A},{B}\nend of list\n",
        json.dumps([{"ip": "203.0.113.9", "network": NET}]),
        json.dumps({"ip": "203.0.113.9", "asn": {"route": NET}}),
        json.dumps({"from_ip": A, "asked_by": B, "nets": [NET], "exclude": ["203.0.113.9"]}),
    ],
)
def test_no_line_is_shown_that_would_change_the_entries_or_hide_a_typo(text):
    assert not re.search(r"(Select|Match)=\S", refusal(read, text))


@pytest.mark.parametrize("row", ["203.0.113.9,{}", "{} 203.0.113.9"])
def test_a_row_with_an_address_and_its_network_is_refused(row):
    assert "give a row only one entry" in refusal(read, row.format(NET))
    assert listed(read(row.format(SIX))) == {"203.0.113.9", SIX}


def test_select_does_not_leave_a_table_whole():
    table = f"ip,site\n{A},north\n{B},south\n"
    assert "pick its rows with Match=" in refusal(read, table, select="[?site=='north'].ip")
    assert listed(read(table, match=",north$")) == {A}


def test_select_picks_a_key_of_yaml():
    assert listed(read(f"allow:\n  - {A}\ndeny:\n  - {B}\n", select="allow")) == {A}


@pytest.mark.parametrize(
    "text",
    [f"allow:\n  - {A}\ndeny:\n  - {B}\n", f"Require ip {A}\nRequire not ip {B}\n", f"{A},active\n{B},revoked\n"],
)
@pytest.mark.parametrize("match", [r"([\d.]{7,})", r"\d"])
def test_a_match_for_every_address_does_not_drop_what_the_file_says_about_them(text, match):
    assert re.search("deny|revoked", refusal(read, text, match=match))


def test_a_match_that_covers_a_note_overrules_it():
    assert listed(read(f"{A} # expired certificate\n", match=r"^(\S+).*")) == {A}


SLOW_MATCHES = [("a" * 60 + "!", "(a+)+$"), ("1" * 3_000_000, r"([\d.]+)-([\d.]+)$")]


@pytest.mark.parametrize(("row", "match"), SLOW_MATCHES, ids=["exponential", "quadratic"])
def test_a_match_that_backtracks_is_refused_in_any_thread(row, match, monkeypatch):
    monkeypatch.setattr(matches, "SECONDS", 0.1)
    with ThreadPoolExecutor() as pool:
        assert "takes too long" in pool.submit(refusal, read, row, match=match).result()


def test_a_match_that_backtracks_is_refused_in_a_process_that_may_not_fork(monkeypatch):
    def fork():
        raise BlockingIOError

    monkeypatch.setattr(matches, "SECONDS", 0.1)
    monkeypatch.setattr(matches.os, "fork", fork)
    assert "takes too long" in refusal(read, SLOW_MATCHES[0][0], match=SLOW_MATCHES[0][1])
    assert listed(read(f"x {A}", match="x (.*)")) == {A}


def test_select_finds_debians_jmespath_as_units_run_us():
    code = (
        f"from alfwrapper.addresses.lists import *; print(len(parse_list({SERVICES.encode()}, 'list', select='nets')))"
    )
    assert subprocess.check_output([sys.executable, "-ESc", code], cwd=Path(__file__).parents[1]) == b"2\n"
