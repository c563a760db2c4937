"""Lists that people write by hand are read, and nothing that such a list takes back or only mentions is admitted."""

import io
import json
import zipfile
from datetime import date, datetime, timedelta, timezone

import pytest
from test_lists import listed, refusal

from alfwrapper.addresses.lists import EmptyList, parse_list, source
from alfwrapper.errors import Error

A, B, C, NET = "192.0.2.7", "198.51.100.9", "203.0.113.9", "203.0.113.0/24"
# Enough rows that those below them meet the fast path.
MANY = [f"10.0.{index >> 7}.{index % 128 * 2 + 1}" for index in range(3000)]


def read(text, **options):
    return parse_list(text.encode() if isinstance(text, str) else text, "list", **options)


@pytest.mark.parametrize(
    "text",
    [
        f"{A} not moved yet\n{B} room 12\n",
        f"{A} Kim's laptop, 24/7 on call\n{B}: the old office (block B)\n",
        f"{A} 12 Main Street\n{B} see https://expired.example.org/10.0.0.1\n",
        f"{A} until further notice\n{B} expires 2999-12-31\n",
        f"# office\n{A}\n# trusted\n{B}\n# disabled\n#{C}\n",
        f"Office:\n{A}\n\nBranch:\n{B}\n",
        f"[office]\n{A}\n{B}\n",
        f"sites:\n  - {A}  # north\n  - '{B}'\n",
        f"---\nsites:\n- {A}\nmore:\n  labs:\n    - {B}\nempty: []\n...\n",
        f"- {A}\n- {B}\n",
        f"sites: [{A}, '{B}']\n",
        f"version: 2\nsites:\n  - name: north\n    ip: {A}\n    enabled: true\n  - {{name: south, ip: {B}}}\n",
        f"sites:\n  - ip: {A}\nsites:\n  - ip: {B}\n",
        f"# Sites\n\nAsk the help desk before you add one.\n\n* `{A}` north\n* **South**: {B}\n\nThat is all.\n",
        f"Sites\n=====\n\n1. {A}\n2. {B}\n",
        f"# Sites\n\n```text\n{A}\n{B}\n```\n",
        f"## Sites\n\n| site | address |\n|:--|--:|\n| north | `{A}` |\n\n## Labs\n\n| ip |\n|---|\n| {B} |\n",
        f"site | address\n--- | ---\nnorth | {A}\nsouth | {B}\n",
        f"ip,hosts,note\n{A},1,\n{B},1,\nTotal,2,checked\n",
        f"hosts;ip\n1.0;{A}\n1;{B}\n2;Total\n",
        f"site,ip\n<b>north</b>,{A}\n1. south,{B}\n",
        f"# ip,expired\n{A},no\n{B},no\n",
        f"site;ip\nnorth;{A}\nsouth;{B}\n;\nGrand total;2\n",
        f"ip,status,expires,revoked_at\n{A},Active,never,\n{B},,2999-01-01T00:00:00Z,\n",
        f"ip,state,country\n{A},Texas,US\n{B},Oslo,NO\n",
        f"ip4:{A}\nip4:{B}\n",
        json.dumps([{"ip": A, "mobile": False}, {"ip": B, "owner": {"name": "Kim", "host": "lab"}}]),
        json.dumps({"north": {"ip": A}, "south": {"ip": B}}),
        json.dumps({"values": [{"name": "sites", "properties": {"addressPrefixes": [A, B]}}]}),
    ],
)
def test_an_ordinary_file_is_read(text):
    assert listed(read(text)) == {A, B}


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (f"{A}\n{B} allowing for delays\n", ""),
        (f"ip_blocks:\n  - {A}\n  - {B}\n", ""),
        (f"allow {A};\nallow {B};\n", "allow"),
        (f"Require ip {A} {B}\n", "allow"),
        (f"Require not ip {A}\nRequire not ip {B}\n", "deny"),
        (f"Deny from {A}\ndeny from {B}\n", "deny"),
        (f"{A}\tpermit\n{B}\tpermit\n", "allow"),
        (f"{A} REJECT go away\n{B} REJECT spam\n", "deny"),
        (f"{A}\n{B} blocked on Monday\n", "deny"),
        (f"{A} DE deny\n{B} FR drop\n", "deny"),
        (f"{A}\n{B} # banned by Kim\n", "deny"),
        (f"ip,action\n{A},drop\n{B},block\n", "deny"),
        (f"ip,allowed\n{A},yes\n{B},yes\n", "allow"),
        (f"blocked_ip\n{A}\n{B}\n", "deny"),
        (f"allow:\n  - {A}\n  # labs\n  - {B}\ndeny: []\n", "allow"),
        (f"deny:\n  labs:\n    - {A}\n  sites:\n    - {B}\n", "deny"),
        (f"# Addresses that we have banned\n\n## Labs\n\n- {A}\n- {B}\n", "deny"),
        (f"# blocklist\n{A}\n{B}\n", "deny"),
        (json.dumps({"whitelist": [A, B]}), "allow"),
        (json.dumps([{"type": "deny", "cidrs": [A, B]}]), "deny"),
        (json.dumps({A: "allow", B: "allow"}), "allow"),
    ],
)
def test_a_list_has_the_verdict_that_its_rows_or_their_heading_carry(text, verdict):
    entries = read(text)
    assert (listed(entries), entries.verdict) == ({A, B}, verdict)
    assert (" says '" in entries.verdict_cause) == bool(verdict)


@pytest.mark.parametrize(
    "text",
    [
        f"allow:\n  - {A}\ndeny:\n  - {C}\n",
        f"allow: [{A}]\ndeny: [{C}]\n",
        f"sites:\n  - {A}\ndeny:\n  - {C}\n",
        f"## Allowed\n- {A}\n## Blocked\n- {C}\n",
        f"# allow\n{A}\n# deny\n{C}\n",
        f"Require ip {A}\nRequire not ip {C}\n",
        f"{A}\n{C} deny\n",
    ],
)
def test_a_list_with_both_verdicts_is_refused(text):
    assert "put what to allow and what to deny in two files" in refusal(read, text)


@pytest.mark.parametrize(
    ("header", "good", "bad"),
    [
        ("ip,status", ",active", ",revoked"),
        ("ip,status", ",active", ",on hold"),
        ("ip,state", ",active", ",INACTIVE"),
        ("ip,enabled", ",1", ",0"),
        ("ip,active", ",x", ","),
        ("ip,revoked_at", ",", ",2020-01-01"),
        ("Adresse;Actif", ";oui", ";non"),
        ("IP;Freigabe", ";ja", ";nein"),
        ("ip,keep", ",YES", ",NO"),
        ("ip,expires", ",2999-01-01", ",2020-01-01"),
        ("ip,Valid until", ",31.12.2999", ",31.12.2020"),
        ("ip,expiry", ",4102444800", ",1577836800"),
        ("ip,expires", ",", ",soon"),
        ("ip,end", ",2999-01-01", ",2020-01-01"),
        ("ip,note", ",lab", ",contract expired"),
        ("ip,note", ",lab", ",lab # revoked"),
        ("", " lab", " lab (disabled)"),
        ("", " lab", " no longer allowed"),
        ("", " until 2999-01-01", " until 2020-01-01"),
        ("", " # lab", " # revoked in May"),
        ("", "", " # expires 1 March 2020"),
        ("", " ; R1", " ; enabled=false"),
    ],
)
@pytest.mark.parametrize("others", [[A], MANY], ids=["short", "long"])
def test_a_row_that_is_taken_back_is_refused_with_its_line(header, good, bad, others):
    text = header + "\n" + "".join(f"{address}{good}\n" for address in others)
    assert listed(read(text)) == set(others)
    message = refusal(read, f"{text}{C}{bad}\n{B}{good}\n")
    assert message.startswith(f"list:{len(others) + 2}: ")
    assert "may not count" in message or "may be in the past" in message


@pytest.mark.parametrize(
    "text",
    [
        f"{A}\n# revoked\n{C}\n",
        "\n".join([*MANY, "# Expired:", C]),
        f"- {A}\n\n## Former partners\n\n- {C}\n",
        f"- {A}\n\nThese are no longer allowed.\n\n- {C}\n",
        f"- {A}\n- ~~{C}~~\n",
        f"- [x] {A}\n- [ ] {C}\n",
        f"| site | ip |\n|---|---|\n| north | {A} |\n| ~~south~~ | {C} |\n",
        f"# Sites\n\n```\nip,expires\n{C},2020-01-01\n```\n",
        f"sites:\n  - {A}\nskip:\n  - {C}\n",
        f"Revoked sites;\nsite;ip\nsouth;{C}\n",
        f"sites:\n  - {A}\nrevoked:\n  # in May\n  - {C}\n",
        f"- ip: {A}\n- ip: {C}\n  enabled: no\n",
        f"- ip: {A}\n- ip: {C}  # revoked\n",
        json.dumps([{"ip": address, "active": address != C} for address in [*MANY, C]]),
        json.dumps([{"ip": C, "meta": {"expiresAt": "2020-01-01T00:00:00Z"}}]),
        json.dumps([{"ips": [A]}, {"ips": [C], "status": "disabled"}]),
        json.dumps({"active": [A], "inactive": [C]}),
        json.dumps({A: True, C: False}),
    ],
    ids=lambda text: text[-60:],
)
def test_an_entry_that_is_taken_back_in_another_way_is_refused(text):
    assert refusal(read, text).startswith("list:")


def test_an_entry_lasts_through_its_last_day_or_minute():
    now = datetime.now(timezone(timedelta(hours=-9)))
    for end in date.today(), (now + timedelta(hours=1)).isoformat():
        assert listed(read(f"ip,expires\n{A},{end}\n")) == {A}
    for end in date.today() - timedelta(1), (now - timedelta(hours=1)).isoformat():
        assert "may not count" in refusal(read, f"ip,expires\n{A},{end}\n")
    assert "write the date like" in refusal(read, f"ip,expires\n{A},01/02/{date.today().year}\n")


@pytest.mark.parametrize(
    "value",
    [
        [{"cidr": A}, {"cidr": B, "uplink": {"cidr": NET}}],
        [{"cidr": A}, {"name": "south", "uplink": {"cidr": NET}}],
        {"ip": A, "uplink": [{"cidr": NET}]},
        {"ip": A, "uplink": [NET]},
        {"ips": [A], "uplink": {"cidrs": [NET]}},
        {"sites": [A], "uplink": {"cidr": NET}},
        {A: [NET]},
        {A: {"uplink": {"cidr": NET}}},
    ],
)
def test_a_prefix_that_a_nested_object_only_mentions_is_refused(value):
    assert "may not belong to the list" in refusal(read, json.dumps(value))


@pytest.mark.parametrize(
    "text",
    [
        f"{A} has sent too many requests\n",
        f"{A} is not on our list.\n",
        f"{A} sent a request that we do not understand.\n",
        f"Sorry, {A}, come back tomorrow\n",
        f"Access denied\nClient address\n{A}\n",
        f"Your IP:\n{A}\n",
        f"Error: quota used up\nIP: {A}\n",
        f"We moved the server last week.\n{A} was the old one.\nAsk Kim for the new one.\n",
        f"The server at {A} answers slowly.\nSo does {B}.\n",
        f"429\n<h1>Slow down</h1>\n{A}\n",
        f"<!-- page -->\n<html>\n<ul>\n- {A}\n",
    ],
)
def test_prose_is_no_list(text):
    assert refusal(read, text).startswith("list")


@pytest.mark.parametrize("short", ["192.0.2.7/2", "192.0.2.7/0", "2001:db8::1/12", "192.0.2.7/192.0.0.0"])
@pytest.mark.parametrize("others", [[], MANY], ids=["short", "long"])
def test_a_prefix_that_looks_cut_short_is_refused(short, others):
    rows = [*others, short, "192.168.1.5/24"]
    assert refusal(read, "\n".join(rows)).startswith(f"list:{len(others) + 1}: ")
    table = "ip,bits\n" + "".join(f"{row},32\n" for row in others) + short.replace("/", ",")
    for text in "\n".join(rows), json.dumps(rows), table:
        assert "cut short" in refusal(read, text)
    assert listed(read("\n".join([*others, "192.168.1.5/24", "0.0.0.0/0"]))) == {*others, "192.168.1.0/24", "0.0.0.0/0"}


@pytest.mark.parametrize(("before", "after"), [("[", "]"), ('{"a": ', "}"), ('{"[\\"": ', "}")])
def test_json_may_nest_32_deep_and_no_more(before, after):
    assert listed(read(f'{before * 31}["{A}"]{after * 31}')) == {A}
    for select in "", "@":
        assert "more than 32 deep" in refusal(read, f'{before * 32}["{A}"]{after * 32}', select=select)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"a: {'[' * 5000}", "more than 32 deep"),
        (f"a: &x [{A}]\nb: *x\n", "list:2: a YAML alias"),
        (f"a: [{A}\nb: c\n", "the YAML is broken"),
        (f"a:\n  - {A}\n  - fileserver\n", "list:3: 'fileserver'"),
        (f"- ip: {A}\n- ip: 192.0.2.300\n", "list:2: '192.0.2.300'"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_yaml_is_refused_with_its_cause(text, cause):
    assert cause in refusal(read, text)


@pytest.mark.parametrize(
    "text",
    [
        f"#{A}\n",
        f";{A}\n",
        f"sites:\n#  - {A}\n",
        f"version: 2\nsites:\n#  - ip: {A}\n",
        f"ip,hosts\n# {A},1\nTotal,1\n",
        f"# Sites\n\nAsk the help desk first.\n\n<!-- - {A} -->\n",
    ],
)
def test_a_list_whose_last_address_is_commented_out_is_empty(text):
    with pytest.raises(EmptyList) as caught:
        read(text)
    assert caught.value.has_commented_address
    assert not caught.value.is_blank


def zipped(files, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def test_the_one_list_in_a_zip_archive_is_read():
    others = {"feed/": "", "README.txt": C, "__MACOSX/feed/._ips.txt": "\0"}
    assert listed(read(zipped({**others, "feed/ips.txt": f"{A}\r\n{B}\r\n"}))) == {A, B}


def test_a_zip_archive_is_refused_past_its_limits(monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 1 << 20)
    assert "larger than 1 MiB unpacked" in refusal(read, zipped({"ips": f"{A}\n" * 200_000}))
    assert "holds 2 files" in refusal(read, zipped({"allow": A, "deny": C}))
    assert "over 1,000 files" in refusal(read, zipped(dict.fromkeys(MANY, "")))
    assert "not packed with deflate" in refusal(read, zipped({"ips": A}, zipfile.ZIP_BZIP2))


def test_a_damaged_zip_archive_never_gives_other_entries():
    data = zipped({"ips": f"{A}\n{B}\n"})
    for index in range(4, len(data)):
        assert "zip archive" in refusal(read, data[:index])
        try:
            assert listed(read(data[:index] + bytes([data[index] ^ 0x81]) + data[index + 1 :])) == {A, B}
        except Error as error:
            assert "zip archive" in str(error)
