"""What may replace a feed's copy, what a feed's secrets may reach, and how its failures are reported."""

# ruff: noqa: F811

import email.utils
import io
import json
import shutil
import time
import zipfile
from pathlib import Path

import pytest
from lab import dropped, served, sh
from test_sets import (  # noqa: F401
    FEED,
    SETS,
    STORE,
    USER,
    certificate,
    define,
    failed_update,
    let_time_pass,
    members,
    private_etc,
    server,
    start_server,
)

from alfwrapper.addresses import sets
from alfwrapper.addresses.sets import definition, updating

SECRET = "s3cr3t-0f-the-f33d"
HOUR = 3600


def fetched(server, page=FEED, *lines):
    server.pages["/feed"] = page
    path = define("feed", f"URL={server.url}/feed", *lines)
    sets.fetch_missing("feed")
    return path


def is_due():
    found = definition.read_definition("feed")
    return updating.is_due(updating.Task(found, found.sources[0]))


@pytest.mark.parametrize("damage", ["truncate -s 90 *.txt", "rm *.txt", "rm *.json", "truncate -s 9 *.txt *.json"])
def test_damaged_store_does_not_let_a_shrunken_list_in(lab, server, damage):
    fetched(server)
    sh(f"cd {STORE}/feed; {damage}")
    assert sets.problems("feed")
    server.pages["/feed"] = "127.0.0.9\n"
    assert "`alfwrapper update --accept feed`" in failed_update(lab, "feed")
    lab.ok("update", "--accept", "feed")
    assert (members("feed"), sets.problems("feed")) == ({"127.0.0.9"}, [])


@pytest.mark.parametrize(
    ("before", "option"), [("127.0.0.2\n127.0.0.3\n", ""), ("127.0.0.2\n", ""), (FEED, "MayBeEmpty=yes")]
)
def test_sentence_does_not_replace_a_list(lab, server, before, option):
    fetched(server, before, option)
    for sentence in "127.0.0.9 has made too many requests\n", "127.0.0.9 wurde leider gesperrt\n":
        server.pages["/feed"] = sentence
        failed_update(lab, "feed")
        assert members("feed") == set(before.split())
    server.pages["/feed"] = "# our own hosts\n" + before.replace("127.0.0.2", "127.0.0.8")
    lab.ok("update", "feed")
    assert "127.0.0.8" in members("feed")


def test_list_that_loses_a_family_is_refused(lab, server):
    four, six = ("".join(form.format(n) for n in range(1, end)) for form, end in [("10.0.0.{}\n", 99), ("2::{}\n", 11)])
    fetched(server, four + six)
    server.pages["/feed"] = four
    assert "lost all its 10 IPv6 entries" in failed_update(lab, "feed")


@pytest.mark.parametrize("line", ["", "Match=", "#Match=^127.0.0.[23]", "Match=^127.0"])
def test_feed_does_not_grow_because_its_selection_was_lost(lab, server, line):
    fetched(server, FEED, "Match=^127.0.0.[23]")
    define("feed", f"URL={server.url}/feed", line)
    assert "the set's Match= line is" in failed_update(lab, "feed")
    with pytest.raises(sets.NeverFetched):
        members("feed")
    lab.ok("update", "--accept", "feed")
    assert "127.0.0.4" in members("feed")


def test_verdict_stays_with_the_copy_and_cannot_turn_round(lab, server):
    fetched(server, "address,action\n127.0.0.2,deny\n127.0.0.3,deny\n")
    assert list(sets.read_set("feed").verdicts) == ["deny"]
    server.pages["/feed"] = "address,action\n127.0.0.2,allow\n127.0.0.3,allow\n"
    assert "the verdict allow" in failed_update(lab, "feed")
    assert list(sets.read_set("feed").verdicts) == ["deny"]


def test_feed_may_be_a_zip_file(server):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("feed.txt", FEED)
    fetched(server, packed.getvalue())
    assert members("feed") == set(FEED.split())


def test_headers_follow_a_redirect_only_on_the_same_server(lab, server, certificate):
    other = start_server(lab, certificate)
    server.pages["/next"] = lambda request: request.reply(302, Location=f"{other.url}/feed")
    lab.write("headers", f"\ufeff# ours\r\nAuthorization: Bearer {SECRET}\r\n", 0o600)
    lines = f"header = Key: {SECRET}; v=1", "Header=Accept: text/plain", f"HeaderFile={lab.folder}/headers # paid"
    fetched(server, lambda request: request.reply(302, Location="/next"), *lines)
    sent = [(each.headers["Authorization"], each.headers["Key"]) for each in server.requests + other.requests]
    assert sent == [(f"Bearer {SECRET}", f"{SECRET}; v=1")] * 2 + [(None, None)]
    assert other.requests[0].headers["Accept"] == "text/plain" and members("feed") == set(FEED.split())
    assert "every user can read Header=" in sets.read_set("feed").warnings[0]
    (SETS / "feed.set").chmod(0o600)
    assert not sets.read_set("feed").warnings


def test_definition_that_is_kept_has_no_header_value_and_still_fetches(lab, server):
    fetched(server, FEED, f"#Header=Key: {SECRET}", "Header=Key: \\", SECRET)
    found = definition.read_definition("feed")
    kept = definition.parse_definition("feed", found.path, found.text)
    assert SECRET not in found.text and kept.sources[0].place == found.sources[0].place
    define("feed", f"URL={server.url}/feed", "Header=Key: a new one")
    ((outcome,),) = updating.update([updating.Task(kept, kept.sources[0])])
    assert not outcome.failed and server.requests[-1].headers["Key"] == "a new one"


def test_secret_that_the_server_echoes_is_neither_shown_nor_stored(lab, server):
    key = lab.write("headers", f"Key: {SECRET}\n", 0o600)
    fetched(server, lambda request: request.reply(200, FEED, ETag=SECRET), f"HeaderFile={key}")
    lab.serve("--allow", "@feed")
    said = [path.read_text() for path in STORE.glob("feed/*")]
    for page in (
        f"{FEED}{'x' * 66} {SECRET}\n",
        lambda request: request.reply(302, Location=f"http://127.0.0.1:1/{SECRET}"),
        lambda request: request.reply(401, SECRET),
    ):
        server.pages["/feed"] = page
        said += [failed_update(lab, "feed"), str(lab.status()), *map(Path.read_text, STORE.glob("feed/*"))]
    assert SECRET[:6] not in str(said) and "/******" in str(said)
    key.write_text("Key: a new one\n")
    assert members("feed") == set(FEED.split())


@pytest.mark.parametrize(
    "line", [f"Header={SECRET}", f"Header=Key: {SECRET} # paid", f"Header=Key: {SECRET}é", f"Key: {SECRET}=="]
)
def test_bad_header_is_not_quoted(lab, line):
    path = define("feed", "URL=https://127.0.0.1/feed", line)
    said = lab.fails("update", "feed")
    assert f"{path}:3: " in said and SECRET not in said


@pytest.mark.parametrize(
    ("text", "mode", "cause"),
    [(SECRET, 0o600, ":1: write NAME: VALUE"), ("#Key: a", 0o600, "no headers"), ("Key: a", 0o644, "chmod 600")],
)
def test_bad_header_file_fails_the_fetch(lab, server, text, mode, cause):
    define("feed", f"URL={server.url}/feed", f"HeaderFile={lab.write('headers', text, mode)}")
    said = failed_update(lab, "feed")
    assert cause in said and SECRET not in said and cause in sets.problems("feed")[0] and not server.requests


@pytest.mark.parametrize(
    ("status", "header", "hours"), [(429, "10800", 3), (503, "date", 3), (429, None, 1), (429, "9" * 30, 48)]
)
def test_server_that_asks_for_a_pause_gets_it(lab, server, status, header, hours):
    header = email.utils.formatdate(time.time() + 3 * HOUR, usegmt=True) if header == "date" else header
    server.pages["/feed"] = lambda request: request.reply(status, Retry_After=header)
    define("feed", f"URL={server.url}/feed", "Refresh=5min")
    assert "the server asked for a pause until" in failed_update(lab, "feed")
    let_time_pass(hours * HOUR - 300)
    assert not is_due()
    let_time_pass(300)
    assert is_due()


def test_failure_stays_in_the_exit_status_while_the_timer_waits(lab, server):
    fetched(server)
    lab.serve("--deny", "@feed")
    server.pages["/feed"] = lambda request: request.reply(500)
    let_time_pass(24 * HOUR)
    assert "answered 500" in failed_update(lab) and "answered 500" in failed_update(lab)
    assert len(server.requests) == 2 and dropped("127.0.0.2") and served("127.0.0.1")


def test_failure_is_reported_when_the_store_cannot_be_written(lab, server):
    fetched(server)
    server.pages["/feed"] = f"{FEED}127.0.0.9\n"
    sh(f"mount --bind -o ro {STORE} {STORE}")
    try:
        assert "Read-only" in failed_update(lab, "feed")
        assert "Read-only" in sets.problems("feed")[0] and not is_due()
    finally:
        sh(f"umount {STORE}")
    lab.ok("update", "feed")
    assert not sets.problems("feed")


def test_update_that_never_ran_is_reported_soon_after_it_was_due(server):
    fetched(server)
    let_time_pass(24 * HOUR + 600)
    assert not sets.problems("feed")
    let_time_pass(600)
    assert "overdue" in sets.problems("feed")[0] and "overdue" in sets.read_set("feed").warnings[0]


def test_users_failure_is_not_hidden_by_roots_copy(lab, server):
    fetched(server)
    server.pages["/feed"] = lambda request: request.reply(500)
    failed_update(lab, "feed", user=USER)
    assert "answered 500" in lab.run("check", "--allow", "@feed", user=USER).stderr
    assert not sets.problems("feed")


def test_copies_of_the_last_release_are_read_and_then_parsed_afresh(lab, server, last_release):
    define("feed", f"URL={server.url}/feed")
    lab.ok("update", "feed", env={"PYTHONPATH": str(last_release)})
    assert (members("feed"), sets.problems("feed")) == (set(FEED.split()), [])
    lab.ok("update", "feed")
    assert server.requests[-1].status == 200
    assert [json.loads(path.read_text())["entries"] for path in STORE.glob("feed/*.json")] == [4]


def test_tor_exits_that_the_last_release_stored_serve_until_the_first_update(lab, server, last_release):
    define("feed", f"URL={server.url}/feed")
    lab.ok("update", "feed", env={"PYTHONPATH": str(last_release)})
    shutil.move(STORE / "feed", STORE / "tor-exits")
    for path in list(STORE.glob("tor-exits/*")):
        path.rename(path.with_stem("url-5ce5e89d5cd774778c5eaa6c"))  # That of its URL in that release.
    lab.serve("--deny", "@tor-exits")
    assert dropped("127.0.0.2") and served("127.0.0.1")


def test_reload_refuses_a_set_that_lost_text(lab):
    path = lab.write("hosts.txt", "127.0.0.2\n127.0.0.3\n")
    define("some", f"File={path}", "Match=127.0.0.2")
    lab.serve("--allow", "@some")
    for line, cause in [
        ("Match=", "is empty"),
        ("#Match=127.0.0.2", "commented out"),
        ("Match=127.0", "cut short"),
        ("Match=127.0.0.2\nAddress=127.0.0.7/2", "looks cut short"),
        ("", "is gone"),
    ]:
        define("some", f"File={path}", line)
        assert cause in lab.fails("reload", "web")
        assert served("127.0.0.2") and dropped("127.0.0.3")
    lab.ok("reload", "web", "--force")
    assert served("127.0.0.3")


def test_row_that_a_feed_revokes_is_no_longer_admitted_and_stays_denied(lab, server):
    rows = "ip,status,expires\n127.0.0.2,active,never\n127.0.0.3,{},2999-01-01\n"
    fetched(server, rows.format("active"))
    lab.serve("--allow", "@feed")
    lab.serve("--deny", "@feed", name="other", port=4243)
    server.pages["/feed"] = rows.format("revoked")
    lab.ok("update", "feed")
    assert served("127.0.0.2") and dropped("127.0.0.3") and dropped("127.0.0.3", 4243) and served("127.0.0.4", 4243)
    assert server.requests[-1].headers["If-None-Match"] is None, "a date may pass while the text stays the same"
