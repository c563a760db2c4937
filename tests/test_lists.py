"""List files are read whole and rightly, or refused in one line."""

from __future__ import annotations

import gzip
import json
import os
import random
import re
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import list_samples
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from alfwrapper.addresses.lists import bulk, documents, objects, read_list, rows, source
from alfwrapper.addresses.lists.records import Records
from alfwrapper.addresses.prefixes import Prefix, parse_prefix
from alfwrapper.errors import Error

NET = "192.0.2.0/24"
PLAIN = "192.0.2.0/24\n198.51.100.9\n2001:db8::/32\n"
quick = settings(
    max_examples=200,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, **options):
        Path("list").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_list("list", **options)

    return read


def listed(entries):
    return {str(Prefix(version, code >> 8, code & 255)) for version, codes in entries.codes.items() for code in codes}


def refusal(read, *arguments, **options):
    with pytest.raises(Error) as caught:
        read(*arguments, **options)
    message = str(caught.value)
    assert message.isprintable()
    return message


def scored(count, separator="\t"):
    return "".join(f"10.0.{index // 100}.{index % 100 * 2 + 1}{separator}{index % 9 + 2}\n" for index in range(count))


SAME_SET = [
    PLAIN.rstrip(),
    PLAIN.replace("\n", "\r"),
    PLAIN.replace("\n", "\xa0\u200b\u2028"),
    PLAIN + "\x1a",
    *(PLAIN.replace("\n", "\r\n").encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
    gzip.compress(PLAIN.encode("utf-16"), mtime=0),
    gzip.compress(PLAIN[:20].encode(), mtime=0) + gzip.compress(PLAIN[20:].encode(), mtime=0) + bytes(9),
    "# feed\n; more\n// more\n\n  192.0.2.0/24# not 10.0.0.1\n198.51.100.9 ; R7\n2001:DB8::/32 // lab\n",
    "192.0.2.0/24, 198.51.100.9, 2001:db8::/32",
    '"192.0.2.0/24",\n"198.51.100.9",\n"2001:db8::/32"',
    "[2001:db8::]/32\n::ffff:192.0.2.0/120\n::ffff:198.51.100.9\n",
    "192.0.2.0/24 the office\n198.51.100.9 2026-01-02 12:30:45 02:00:00:aa:bb:cc\n2001:db8::/32 - lab\n",
    "     12 192.0.2.0/24\n      3 198.51.100.9\n      1 2001:db8::/32\n",
    "ip address\n" + PLAIN,
    "ip,seen\n192.0.2.0/24,25.12.2026\n198.51.100.9,2026-01-02T03:04:05Z\nip,seen\n2001:db8::/32,\n",
    "Partners;\n;\nName;Net\nK\xf6ln #2;192.0.2.0/24\n;198.51.100.9\n;\nLab;2001:db8::/32\n".encode("latin-1"),
    "IP list\nName;Net\n;192.0.2.0/24\nB;198.51.100.9\nC;2001:db8::/32\n",
    json.dumps({"whitelist": {"v4": PLAIN.split()[:2], "v6": PLAIN.split()[2:]}}),
    'note,cidr\n"was\nhere, once",192.0.2.0/24\n5" disk,198.51.100.9\n,2001:db8::/32\n',
    "network,gateway\n192.0.2.0/24,10.0.0.1\n198.51.100.9,10.0.0.1\n2001:db8::/32,\n",
    "ipv4,ipv6\n192.0.2.0/24,2001:db8::/32\n198.51.100.9,\n",
    "address,cidr\n192.0.2.0,24\n198.51.100.9,32\n2001:db8::,32\n",
    json.dumps(PLAIN.split()),
    json.dumps(PLAIN.split()).replace("/", "\\/"),
    json.dumps(dict.fromkeys(PLAIN.split(), 3)),
    json.dumps({address: {"score": 24} for address in PLAIN.split()}),
    json.dumps({"count": 3, "data": [[address, "ZZ"] for address in PLAIN.split()]}),
    json.dumps([{"value": address, "enabled": True, "exclude": []} for address in PLAIN.split()]),
    '{"ip": "192.0.2.0/24"}\n{"ip": "198.51.100.9"}\n{"ip": "2001:db8::/32"}\n{"prefixes": 3}\n',
    '{"a": ["192.0.2.0/24"], "a": ["198.51.100.9", "2001:db8::/32"], "your_ip": "10.0.0.1"}',
]


@pytest.mark.parametrize("content", SAME_SET)
def test_every_way_of_saving_a_list_gives_the_same_set(read, content):
    assert listed(read(content)) == set(PLAIN.split())


WHOLE_NETWORK = [
    *(f"192.0.2.0{dash}192.0.2.255" for dash in ("-", " - ", " to ", "..", "\u2013", " ~ ")),
    *(f"192.0.2.0{gap}255.255.255.0" for gap in ("/", " / ", " ", "\t", ",", ";", " ; ", " netmask ", ",lab,")),
    "192.0.2.0 /24",
    "192.0.2.0,/24",
    "192.0.2.0/24 255.255.255.0",
    "192.0.2.0 255.255.255.0 ; R7",
    "address,prefix_length\n192.0.2.0,24",
    "PrefixLength;IPAddress\n24.0;192.0.2.0",
    "Subnet Mask,IP\n255.255.255.0,192.0.2.0",
    "ip,subnet\n192.0.2.0,255.255.255.0",
    "# ip,masklen\n192.0.2.0,24",
    "#,ip,bits\n1,192.0.2.0,24",
    "last_ip,first_ip\n192.0.2.255,192.0.2.0",
    "start end\n192.0.2.0 192.0.2.255",
    "# Start\tEnd\tNetblock\tAttacks\n# see the site\n192.0.2.0\t192.0.2.255\t24\t512",
    '[{"ip": "192.0.2.0", "prefixLength": 24}]',
    '[{"rangeStart": "192.0.2.0", "rangeEnd": "192.0.2.255"}]',
    '{"192.0.2.0": {"mask": 24}}',
    '{"ip": "192.0.2.0", "size": {"length": 24}}',
    "# Columns: ip, Prefix Length (bits)\n192.0.2.0,24",
    '{"192.0.2.0": "255.255.255.0"}',
    '[["192.0.2.0", "255.255.255.0"]]',
]


@pytest.mark.parametrize("content", WHOLE_NETWORK)
def test_a_range_mask_or_length_is_read_whole(read, content):
    assert listed(read(content)) == {NET}


def test_a_range_becomes_the_fewest_prefixes(read):
    assert listed(read("192.0.2.1-192.0.2.8")) == {"192.0.2.1", "192.0.2.2/31", "192.0.2.4/30", "192.0.2.8"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("192.0.2.0,192.0.2.255", "may be a range"),
        ("192.0.2.0\t192.0.2.255\t25\t512", "may be a range"),
        ("192.0.2.0 -> 192.0.2.255", "may be a range"),
        ("von;bis\n192.0.2.0;192.0.2.255", "may be a range"),
        ('[["192.0.2.0", "192.0.2.255"]]', "may be a range"),
        ('{"range": ["192.0.2.0", "192.0.2.255"]}', "may be one range"),
        ('{"start": {"ip": "192.0.2.0"}, "end": {"ip": "192.0.2.255"}}', "'start' holds an address"),
        ("192.0.2.1-9", "not a whole range"),
        ("192.0.2.1 - 9", "not a whole range"),
        ("192.0.2.1 -", "breaks off"),
        ("start,end\n192.0.2.1,", "no end"),
        ("start,end\n,192.0.2.1", "no start"),
        ("ip,end\n192.0.2.1,9", "may widen"),
        ("192.0.2.9-192.0.2.1", "backwards"),
        ("192.0.2.1-2001:db8::1", "one family"),
        ("192.0.2.0 0.0.0.255", "wildcard mask"),
        ("192.0.2.0/0.0.0.255", "wildcard mask"),
        ("ip,wildcard\n192.0.2.0,255.255.255.255", "may widen"),
        ("192.0.2.0 255.0.255.0", "not a contiguous"),
        ("192.0.2.0 netmask 0xffffff00", "not a netmask"),
        ("192.0.2.0/25 255.255.255.0", "does not fit"),
        ("start,end,length\n192.0.2.0,192.0.2.9,24", "does not fit"),
        ("ip,length\n192.0.2.0,256", "at most 32"),
        ("ip,length\n192.0.2.0,", "is empty"),
        ("ip,length\n192.0.2.0,#N/A", "is empty"),
        ("ip,length\n192.0.2.0", "is empty"),
        ('{"ip": "192.0.2.0", "mask": null}', "is empty"),
        ("192.0.2.0,24", "may be a prefix length"),
        ("192.0.2.0 ; 25", "may be a prefix length"),
        ("192.0.2.7 24", "may be a prefix length"),
        ("2001:db8:: 32", "may be a prefix length"),
        ("192.0.2.0,100", "count of addresses"),
        ("192.0.2.0,ZZ,256", "count of addresses"),
        ("192.0.2.0,3221226239", "count of addresses"),
        ("ip,Laenge\n192.0.2.0,24", "may be a prefix length"),
        ('{"192.0.2.0": 24}', "may be a prefix length"),
        pytest.param("192.0.2.1,32\n" * 9000 + "192.0.2.0,25\n", "may be a prefix length", id="late length"),
        ("ip,count\n192.0.2.1,100", "may widen"),
        ("192.0.2.1 +9", "may widen"),
        ("192.0.2.1,len=24", "may widen"),
        ("192.0.2.1,100 hosts", "may widen"),
        ('{"mask": 24, "nets": ["192.0.2.0"]}', "stands apart"),
        ("2|ripencc|20260101|1|19830705|20260101|+0100\nripencc|ZZ|ipv4|192.0.2.0|256|20260101|assigned", "RIR"),
        ("192.0.2.*", "wildcards"),
        ("192.0.2.1 to 9", "not a whole range"),
        ("192.0.2.1 through 9", "may widen"),
        ("192.0.2.0 24 2026-01-02", "may be a prefix length"),
        ("192.0.2.1;lab;/24", "may widen"),
        ("192.0.2.0,24 office", "may be a prefix length"),
        ("192.0.2.0 ffffff00", "may widen"),
        ("ip,prefix_len_v4\n192.0.2.5,9", "may widen"),
        ('["192.0.2.0", "255.255.255.0"]', "may be one range"),
        ('["192.0.2.0", "192.0.2.9"]\n["192.0.2.20", "192.0.2.29"]', "may be a range"),
    ],
)
def test_a_row_is_never_shrunk_to_its_first_address(read, content, cause):
    assert cause in refusal(read, content)


@pytest.mark.parametrize(
    "content",
    [
        f"{NET}\n!192.0.2.1",
        f"{NET}\n! 192.0.2.1",
        f"{NET} !192.0.2.1",
        f"{NET} except 192.0.2.1",
        f"{NET}\nexcept\n192.0.2.1",
        f"{NET}\n192.0.2.1 nomatch",
        f"deny 192.0.2.1;\nallow {NET};",
        f"{NET} REJECT\n192.0.2.1 OK",
        f"{NET},deny\n192.0.2.1,allow",
        f"ip,action\n{NET},1",
        f"ip,excluded\n{NET},192.0.2.1",
        f"ip,enabled\n{NET},no",
        f"allowed_ip,blocked_ip\n{NET},\n,192.0.2.1",
        json.dumps({"include": [NET], "exclude": ["192.0.2.1"]}),
        json.dumps({"cidr": NET, "except": ["192.0.2.1"]}),
        json.dumps({"whitelist": [NET], "blacklist": ["192.0.2.1"]}),
        json.dumps({"whitelist": ["192.0.2.1"], "prefixes": [NET]}),
        json.dumps([{"cidr": NET, "action": "log"}]),
        json.dumps([{"cidr": NET, "negate": True}]),
        json.dumps([{"cidr": NET, "meta": {"action": "log"}}]),
        json.dumps([NET, "!192.0.2.1"]),
    ],
)
def test_a_list_with_both_verdicts_or_with_exceptions_is_refused(read, content):
    assert re.search("in two files|exception|may not belong|text comes before|'except'", refusal(read, content))


@pytest.mark.parametrize(
    "typo",
    [
        *("192.0.2.300", "192.0.2", "192.0.2.1.5", "192,0,2,1", "l92.0.2.1", "192.O.2.1", "192.0.2.1/", "3221225985"),
        *("2001:db8:::1", "2001:db8", "192.0.2.0/33", "192.0.02.1", "192.0.2.1:80", "fe80::1%eth0", "\u0661.0.2.1"),
        *("office.example.org", "fileserver", "localhost"),
    ],
)
@pytest.mark.parametrize("column", ["", ",lab"])
def test_a_typo_is_refused_with_its_line_even_in_the_first_row(read, typo, column):
    if not (column and typo == "fileserver"):  # Two plain words are a header, which earns a warning.
        assert refusal(read, f"{typo}{column}\n{NET}{column}\n").startswith("list:1: ")
    assert refusal(read, f"{NET}{column}\n\n{typo}{column}\n").startswith("list:3: ")
    assert refusal(read, json.dumps([NET, typo], indent=1, ensure_ascii=False)).startswith("list:3: ")
    assert refusal(read, json.dumps([{"ip": typo}, {"ip": NET}], indent=1, ensure_ascii=False)).startswith("list:3: ")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "list: the file is empty"),
        ("\n \n# moved\n", "list: the file lists no addresses"),
        ("ip,score\n", "list: the file lists no addresses"),
        ('{"prefixes": []}', "list: the file lists no addresses"),
        ("\n<!DOCTYPE html>\n192.0.2.1\n", "list:2: this is an HTML page"),
        ("Your address 192.0.2.1 is over its quota", "text comes before"),
        ('{"error": "quota", "ip": "192.0.2.1"}', "error reply"),
        ('{"asked_by": "10.0.0.1", "nets": ["192.0.2.1"]}', "may not belong"),
        ('{"dns": ["10.0.0.1"], "web": ["192.0.2.1"]}', "may not belong"),
        ('[["192.0.2.1"], ["example.org"]]', "host names are not looked up"),
        ("0.0.0.0 ads.example.org\n", "hosts file"),
        ('[\n"192.0.2.1",\n"192.0', "list:3: the JSON is cut short"),
        ('["192.0.2.1"]\n192.0.2.2\n', "list:2: text follows the JSON"),
        ('["192.0.2.1",\n]', "the JSON is broken"),
        ('// feed\n["192.0.2.1"]', "list:2: JSON starts here"),
        (";Name;Net\n;A;192.0.2.0/24\n", "list:2: this may be a comment"),
        ("name,ip\nlab,fileserver\nvpn,192.0.2.1\n", "list:2: 'fileserver'"),
        ('ip,note\n192.0.2.1,"a\n192.0.2.2,"b\n', "list:2: a quote is never closed"),
        ("[" * 40 + '"192.0.2.1"' + "]" * 40, "nests more than 32"),
        pytest.param("[" * 200_000, "nests more than 32", id="deep"),
        ('ip,note\n192.0.2.1,"a\n192.0.2.2,b\n', "list:2: a quote is never closed"),
        (";192.0.2.1;a\nlab;192.0.2.2;b\n", "list:1: this may be a comment"),
        ("name,ip,other\nlab,,192.0.2.1\n", "not where the header says"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-3], "cut short"),
        (gzip.compress(PLAIN.encode(), mtime=0) + b"192.0.2.1", "damaged"),
        (PLAIN.encode("utf-16")[:-1], "cut short"),
        (b"PK\x03\x04\0\0", "zip archive is damaged"),
        (b"\x7fELF\2\1\1\0\0", "binary data"),
        ("\x1b[2J192.0.2.1", "\\x1b[2J"),
    ],
)
def test_what_is_no_list_is_refused_with_its_cause(read, content, cause):
    assert cause in refusal(read, content)


def test_a_path_that_is_no_list_file_is_refused(tmp_path):
    assert "No such file" in refusal(read_list, str(tmp_path / "new\nline"))
    assert "not a file name" in refusal(read_list, "a\0b")
    assert "directory" in refusal(read_list, str(tmp_path))
    assert "larger than 256 MiB" in refusal(read_list, "/dev/zero")


def test_a_fifo_with_no_writer_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "SILENCE", 0.01)
    os.mkfifo(tmp_path / "fifo")
    assert "gave up waiting" in refusal(read_list, str(tmp_path / "fifo"))


def test_a_pipe_is_read_to_its_end():
    reader, writer = os.pipe()
    os.write(writer, PLAIN.encode())
    os.close(writer)
    assert len(read_list(f"/dev/fd/{reader}")) == 3
    os.close(reader)


def test_an_endless_pipe_is_refused(monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 1 << 20)
    reader, writer = os.pipe()

    def feed():
        with suppress(BrokenPipeError):
            while True:
                os.write(writer, b"192.0.2.1\n" * 400)

    thread = threading.Thread(target=feed, daemon=True)
    thread.start()
    message = refusal(read_list, f"/dev/fd/{reader}", 1000)
    os.close(reader)
    thread.join()
    os.close(writer)
    assert "larger than 1 MiB" in message


def test_too_many_lines_and_too_long_a_line_are_refused(read, monkeypatch):
    monkeypatch.setattr(source, "MAX_LINES", 1000)
    assert "more than 1,000 lines" in refusal(read, PLAIN + "\n" * 1000)
    assert refusal(read, PLAIN + "192.0.2.1 " + "x" * (5 << 20)).startswith("list:4: the line is longer")


def test_the_size_limit_counts_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 1 << 20)
    assert "larger than 1 MiB unpacked" in refusal(read, gzip.compress((b"#" * 999 + b"\n") * 2000))


def test_json_with_too_many_values_is_refused_before_it_is_parsed(read, monkeypatch):
    monkeypatch.setattr(documents, "MAX_VALUES", 100)
    assert "more than 100 values" in refusal(read, "[" + "[]," * 100)


def test_comments_do_not_count_against_the_limit(read):
    table = "start,end,note\n" + "; 192.0.2.1\n# 192.0.2.2\n192.0.2.0,192.0.2.1,{}\n".format("x" * 200) * 6000
    assert len(read(table, limit=6000)) == 6000
    assert refusal(read, table, limit=5000).startswith("list:15004: the rules hold more than 5 million")


def test_a_list_may_fill_its_room_but_not_pass_it(read):
    assert len(read(scored(9000), limit=9000)) == 9000
    assert refusal(read, scored(9000), limit=8999).startswith("list:9000: the rules hold more than 5 million")
    assert "5 million" in refusal(read, json.dumps(PLAIN.split()), limit=2)
    assert "5 million" in refusal(read, "192.0.2.1-192.0.2.8", limit=3)


@pytest.mark.parametrize("header", ["", "# IP\tnumber of lists\n#\n", "ip\tscore\n"])
def test_a_score_column_is_not_taken_for_lengths(read, header):
    entries = read(header + "10.0.0.0\t8\n" + scored(300))
    assert {code & 255 for code in entries.codes[4]} == {32}


def test_a_header_says_that_a_number_is_a_score(read):
    assert listed(read("# address,score\n192.0.2.0,24\n")) == {"192.0.2.0"}


def test_host_bits_are_masked_with_one_warning(read):
    entries = read(f"{NET}\n" + "192.0.2.7/24\n" * 9000)
    assert listed(entries) == {NET}
    assert entries.warnings == ["list:2: host bits are set and were masked (9,000 in this file)"]


def test_an_address_that_is_skipped_earns_a_warning(read):
    assert read(f"network,gateway\n{NET},10.0.0.1\n").warnings[0].startswith("list:2: an address was skipped")


def test_a_header_of_unknown_names_earns_a_warning(read):
    assert read(f"Ort;Bereich\nLab;{NET}\n").warnings[0].startswith("list:1: ")


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (f"# {NET}\n\n192.0.2.0-192.0.2.255\n{NET}\n", 3),
        pytest.param("10.0.0.1\r\n\r\n::1\r\n" * 9000 + f"{NET}\n", 27001, id="long"),
        (json.dumps({"note": f"{NET}0", "list": [{"id": '"', "ip": NET}]}, indent=1), 6),
    ],
)
def test_line_of_names_the_first_line_that_gave_a_prefix(read, content, line):
    entries = read(content)
    assert entries.line_of(parse_prefix(NET)[0]) == line
    assert entries.line_of(parse_prefix("203.0.113.1")[0]) is None


def test_a_plain_list_needs_no_parser_imported(tmp_path):
    (tmp_path / "list").write_text(PLAIN)
    code = "import sys; from alfwrapper.addresses.lists import read_list; read_list(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-Sc", code, tmp_path / "list"], cwd=Path(__file__).parents[1])
    assert not {b"jmespath", b"csv", b"gzip", b"zlib", b"ipaddress", b"yaml", b"zipfile"} & set(modules.split())


def table(head, row, count=20_000):
    return head + "".join(row.format(f"10.{index >> 8}.{index & 255}", index) for index in range(count))


LARGE = {
    "scores": scored(20_000),
    "header": "# ip,score\n" + scored(20_000, ","),
    "references": scored(20_000, " ; R"),
    "mixed": "::1\n10.0.0.0/8 # a\n" * 20_000,
    "ranges": table("", "{0}.3 - {0}.77\n"),
    "csv": table("name,ip,seen\n", '"Org {1}, Ltd",{0}.1,2026-01-02T03:04:05Z\r\n'),
    "range columns": table("start;end;country\n", "{0}.0;{0}.255;NO\n"),
    "length column": table("address,prefix_length\n", "{0}.0,24\n"),
    "json array": table("[", '"{0}.1",') + '"::1"]',
    "json lines": table("", '{{"id": {1}, "cidr": "{0}.0/24", "seen": null}}\n'),
}


@pytest.mark.parametrize("form", LARGE)
def test_large_lists_take_the_fast_path(read, monkeypatch, form):
    slow = []
    general = Records.read
    monkeypatch.setattr(Records, "read", lambda *call: slow.append(1) or general(*call))
    assert len(read(LARGE[form])) >= 20_000
    assert len(slow) < 400


def outcome(read, content):
    try:
        entries = read(content)
    except Error as error:
        return str(error)
    found = [sorted(zip(entries.codes[version], map(entries.to_line, entries._lines[version]))) for version in (4, 6)]
    return found, sorted(entries.warnings), set(entries.used), set(entries.ignored), entries.verdict


ADDRESSES = st.one_of(st.ip_addresses().map(str), st.sampled_from(["0.0.0.0", "::", "::ffff:1.2.3.4", "255.0.0.0"]))
LENGTHS = st.sampled_from(["", "", "", "/0", "/8", "/24", "/32"])
TAILS = st.sampled_from(["", "", "", " ", " # a", "\t7", ",7", " 7", " ; R1", ",ZZ", "\t24"])
ROWS = st.one_of(st.tuples(ADDRESSES, LENGTHS, TAILS).map("".join), st.sampled_from(["", "# a", "\t"]))
ODD = st.tuples(st.just("") | ADDRESSES, st.text("0123af:./ \t,;#-OK", max_size=5)).map("".join)
HEADS = st.sampled_from(["", "ip\n", "ip,score\n", "ip,bits\n", "# ip\tlists\n", "ip id\n", "ip;x\n", "start,id\n"])


@quick
@given(HEADS, st.sampled_from(["\t", ",", " "]), st.lists(ROWS, max_size=8), ODD)
def test_the_fast_path_agrees_with_the_general_one(read, head, separator, plain, odd):
    assert_paths_agree(read, head + scored(110, separator) + "\n".join([*plain, odd, *plain[:1]]))


def assert_paths_agree(read, content):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "BLOCK", 61)
        patch.setattr(objects, "CHUNK", 3)
        fast = outcome(read, content)
        patch.setattr(bulk, "read_table", lambda *_: False)
        assert fast == outcome(read, content), content


def test_the_fast_path_agrees_on_tables_with_one_odd_cell(read):
    for seed in range(1500):
        assert_paths_agree(read, list_samples.odd_table(random.Random(seed)))


PIECES = [*'\n\n,;\t "#-/[]{}:!\\', "192.0.2.0", "::1", "255.255.255.0", "24", "ip", "start", "end", "mask", "\xb2"]


@quick
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join) | st.binary(max_size=20))
def test_any_input_gives_a_list_or_one_line_of_error(read, content):
    result = outcome(read, content)
    assert not isinstance(result, str) or (result.startswith("list:") and result.isprintable())


def test_rows_between_two_stray_quotes_are_not_swallowed(read):
    assert "never closed" in refusal(read, 'ip,note\n192.0.2.1,"5 inch\n192.0.2.2,x\n192.0.2.3,3.5"\n')
