"""Named sets, against a real HTTPS server in the lab's network namespace."""

import gzip
import http.server
import json
import os
import ssl
import subprocess
import threading
import time
from pathlib import Path

import pytest
from lab import NOBODY, dropped, eventually, served, sh
from test_without_root import Broker

from alfwrapper.addresses import sets
from alfwrapper.addresses.prefixes import Prefix, parse_prefix
from alfwrapper.addresses.sets import definition, fetching, store
from alfwrapper.errors import Error

SETS = Path(definition.SYSTEM_FOLDER)
STORE = Path(store.SYSTEM_FOLDER)
FEED = "127.0.0.2\n127.0.0.3\n127.0.0.4\n2001:db8::4\n"
USER = 4321


@pytest.fixture(scope="module")
def certificate(public_copy):
    sh(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=feeds "
        "-addext subjectAltName=IP:127.0.0.1,DNS:location.ipfire.org "
        "-keyout /run/feeds.key -out /run/feeds.pem 2>/dev/null"
    )
    return "/run/feeds.pem"


@pytest.fixture(autouse=True)
def private_etc(lab, certificate, monkeypatch):
    """An /etc that the test may change, in which only /etc/hosts resolves names, and an empty store."""
    for name in ("upper", "work"):
        (lab.folder / name).mkdir()
    layers = f"lowerdir=/etc,upperdir={lab.folder}/upper,workdir={lab.folder}/work"
    sh(f"mount -t overlay -o {layers} overlay /etc")
    lab.callback(sh, "umount --lazy /etc")
    sh(f"rm -rf /etc/alfwrapper {STORE}; mkdir -p {SETS}; sed -i 's/^hosts:.*/hosts: files/' /etc/nsswitch.conf")
    resolve()
    lab.environment["SSL_CERT_FILE"] = certificate
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    for name in ("https_proxy", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)


def resolve(*lines):
    Path("/etc/hosts").write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self)
        page = self.server.pages[self.path.partition("?")[0]]
        if callable(page):
            page(self)
        elif self.headers["If-None-Match"] == f'"{hash(page)}"':
            self.reply(304)
        else:
            self.reply(200, page, ETag=f'"{hash(page)}"')

    def reply(self, status, body=b"", **headers):
        body = body.encode() if isinstance(body, str) else body
        self.status = status
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def start_server(lab, certificate=None, port=0):
    server = lab.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler))
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, "/run/feeds.key")
        server.socket = context.wrap_socket(server.socket, server_side=True)
    server.pages, server.requests = {"/feed": FEED}, []
    server.url = f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    lab.callback(server.shutdown)
    return server


@pytest.fixture
def server(lab, certificate):
    return start_server(lab, certificate)


def define(name, *lines):
    path = SETS / f"{name}.set"
    path.write_text("\n".join(["[Set]", *lines, ""]))
    return path


def members(name):
    codes = sets.read_set(name, 10**6).codes
    return {str(Prefix(version, code >> 8, code & 255)) for version in codes for code in codes[version]}


def prefix(text):
    return parse_prefix(text)[0]


def failed_update(lab, *words, **how):
    done = lab.run("update", *words, **how)
    errors = [line for line in done.stderr.splitlines() if not line.startswith("alfwrapper: warning: ")]
    assert (done.returncode, len(errors)) == (1, 1), done.stderr
    return errors[0]


def let_time_pass(seconds):
    for path in STORE.glob("*/*.json"):
        state = json.loads(path.read_text())
        state.update({key: state[key] and state[key] - seconds for key in ("attempted", "succeeded")})
        state["leaving"] = {address: moment - seconds for address, moment in state.get("leaving", {}).items()}
        path.write_text(json.dumps(state))


def test_sources_add_up_and_each_entry_can_be_traced(lab, server):
    (SETS / "partners.txt").write_text("# partners\n198.51.100.0/24\n")
    resolve("192.0.2.77 home.example", "2001:db8::77 home.example")
    Path("/etc/host.conf").write_text("multi on\n")
    path = define(
        "all", "Address=192.0.2.0/24, ::1", "File=partners.txt", "Host=Home.example", f"URL={server.url}/feed"
    )
    with pytest.raises(sets.NeverFetched, match="run `alfwrapper update all`") as raised:
        sets.read_set("all", 100)
    assert (raised.value.name, server.requests) == ("all", [])
    sets.fetch_missing("all")
    sets.fetch_missing("all")
    assert len(server.requests) == 1
    assert members("all") == {"192.0.2.0/24", "::1", "198.51.100.0/24", "192.0.2.77", "2001:db8::77", *FEED.split()}
    found = sets.read_set("all", 100)
    assert (len(found), found.refreshes, len(found.description), sets.problems("all")) == (9, True, 4, [])
    assert found.files[:2] == [str(path), f"{SETS}/partners.txt"] and len(found.files) == 4
    assert found.locate(prefix("192.0.2.9")) == f"{path}:2"
    assert found.locate(prefix("198.51.100.0/24")) == f"{SETS}/partners.txt:2"
    assert found.locate(prefix("192.0.2.77")) == f"Host=home.example at {path}:4"
    assert found.locate(prefix("127.0.0.3")) == f"URL={server.url}/feed, stored in {found.files[3]}:3"
    assert Path(found.files[3]).read_text().splitlines()[2] == "127.0.0.3"
    with pytest.raises(Error, match="entries"):
        sets.read_set("all", 8)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Address=10.0.0.0/33", ":2: Address=10.0.0.0/33: an IPv4 prefix is at most 32"),
        ("File=a # ours \\\nSelect=a", ":2: the \\ would make the next line a part of this comment"),
        ("Address=::1\nHeader=Key: a", ":3: Header= applies to URL="),
        ("Address=::1\nAcceptOldData=yes", ":3: AcceptOldData= applies to Country= and ASN="),
        ("URL=https://a.example/\nURL=https://b.example/\nHeader=Key: a", ":3: a second server would get"),
        ("File=a\0", ":1: this is binary"),
        ("Address=@other", "cannot contain another set"),
        ("Adress=10.0.0.1", ":2: unknown key Adress=; did you mean Address=?"),
        ("10.0.0.1", ":2: write KEY=VALUE"),
        ("Address=10.0.0.1\n[Sets]", ":3: [Sets]: the only section header is [Set]"),
        ("Address=10.0.0.1\nAddress=", "the set has no sources"),
        ("Host=192.0.2.1", "use Address="),
        ("Host=192.0.2", "not a host name"),
        ("Host=*.example.org", "not a host name"),
        ("URL=http://example.org/list", "use https"),
        ("URL=http://127.0.0.1.example.org/list", "use https"),
        ("URL=https://example.org:port/?token=secret", ":2: URL=https://example.org:port/?...: not a URL"),
        ("URL=file:///etc/list", "use File="),
        ("File=https://example.org/list", "use URL="),
        ("File=missing.txt", f":2: {SETS}/missing.txt: "),
        ("Country=Germany", "two-letter"),
        ("Country=uk", "GB"),
        ("ASN=AS0", "an AS number is a number from 1"),
        ("Host=a.example\nRefresh=daily", ":3: Refresh=daily: not a time"),
        ("Address=::1\nSelect=hooks", ":3: Select= applies to File= and URL="),
        ("File=a\nSelect=a\nFile=b\nSelect=b", ":5: Select= applies to the whole set"),
        ("File=a\nMatch=(", ":3: Match=(: not a regular expression"),
    ],
)
def test_bad_set_file_gets_its_place_and_cause(text, cause):
    path = define("bad", text)
    with pytest.raises(Error) as raised:
        sets.read_set("bad", 100)
    assert str(raised.value).startswith(f"{path}:") and cause in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_set_file_may_come_from_another_editor(lab, encoding):
    path = lab.write("my list.txt", "192.0.2.1\n")
    text = f'\ufeff; ours\r\n[Set]\r\n File = "{path}"\r\nAddress="::1" \\\r\n "::2"\r\nMayBeEmpty="no"'
    (SETS / "edited.set").write_bytes(text.encode(encoding))
    assert members("edited") == {"192.0.2.1", "::1", "::2"}


def test_bad_arguments_change_nothing(lab, server):
    define("feed", f"URL={server.url}/feed")
    assert "did you mean @feed?" in lab.fails("update", "feed", "feeds")
    assert "a set's name has" in lab.fails("update", "../feed")
    assert "--accept needs the name" in lab.fails("update", "--accept")
    assert "no such set" in sets.problems("feeds")[0]
    assert not STORE.exists() and not server.requests


def cut_off_chunks(request):
    request.protocol_version = "HTTP/1.1"
    request.reply(200, f"40\r\n{FEED}", Content_Length=None, Transfer_Encoding="chunked")


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (lambda request: request.reply(503, FEED), "answered 503"),
        (lambda request: request.reply(206, FEED), "status 206"),
        ("<html><body>Your address 127.0.0.9 is blocked</body></html>", "download"),
        ("", "the download is empty"),
        ("# nothing today\n", "no addresses"),
        ("127.0.0.2\n", "shrank from 4 entries to 1; if that is right, run `alfwrapper update --accept feed`"),
        (f"{FEED}0.0.0.0/2\n192.0.0.0/2\n", "half or more of the IPv4 internet"),
        ("127.0.0.2\n127.0.0.3\n", "shrank from 4 entries to 2"),
        (f"{FEED}0.0.0.0/0\n", "every IPv4 address"),
        (f"{FEED}::/1\n8000::/1\n", "every IPv6 address"),
        (f"{FEED}2000::/3\n", "half or more of the IPv6 internet"),
        (lambda request: request.reply(200, f"{FEED}10.0.0.0/2", Content_Length=99), "cut off"),
        (lambda request: request.reply(200, f"{FEED}10.0.0.0/2", Content_Length=None), "cut off"),
        (cut_off_chunks, "cut off"),
        (gzip.compress(FEED.encode())[:-6], "cut short"),
        (lambda request: request.reply(200, Content_Length=1 << 30), "larger than 64 MiB"),
        (lambda request: request.reply(302, Location="http://127.0.0.1:1/feed"), "which is not https"),
        (
            lambda request: request.reply(302, Location=f"https://localhost:{request.server.server_port}/feed"),
            "certificate is not trusted",
        ),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_download_keeps_the_last_good_copy(lab, server, page, cause):
    define("feed", f"URL={server.url}/feed")
    sets.fetch_missing("feed")
    server.pages["/feed"] = page
    assert cause in failed_update(lab, "feed")
    assert members("feed") == set(FEED.split())
    (problem,) = sets.problems("feed")
    assert cause in problem and "the last good copy is" in problem


def test_requests_are_conditional_and_a_smaller_list_can_be_accepted(lab, server):
    define("feed", f"URL={server.url}/moved")
    server.pages["/moved"] = lambda request: request.reply(308, Location="/feed")
    assert "updated; entries: 4" in lab.ok("update", "@feed")
    assert "unchanged" in lab.ok("update", "feed")
    assert server.requests[-1].status == 304
    server.pages["/feed"] = "127.0.0.9\n"
    assert "shrank" in failed_update(lab, "feed")
    lab.ok("update", "--accept", "feed")
    assert (members("feed"), sets.problems("feed")) == ({"127.0.0.9"}, [])

    (copy,) = STORE.glob("feed/*.txt")
    copy.write_text(copy.read_text().replace("127.0.0.9", "127.0.0.0/8"))
    with pytest.raises(sets.NeverFetched, match="damaged"):
        members("feed")
    lab.ok("update", "feed")
    assert members("feed") == {"127.0.0.9"}


def test_unknown_issuer_is_refused_and_loopback_needs_no_tls(lab, server):
    del lab.environment["SSL_CERT_FILE"]
    define("secure", f"URL={server.url}/feed")
    define("plain", f"URL={start_server(lab).url}/feed")
    assert "certificate is not trusted" in failed_update(lab, "secure", "plain")
    assert members("plain") == set(FEED.split())
    assert "never fetched: the server's certificate" in sets.problems("secure")[0]


def test_download_has_no_privilege_and_shows_no_secret(lab, server):
    seen = []

    def look_at_the_client(request):
        pid = sh(f"ss -Htnp dport = :{server.server_port}").partition("pid=")[2].partition(",")[0]
        seen.append(Path(f"/proc/{pid}/status").read_text() + Path(f"/proc/{pid}/cmdline").read_text())
        request.reply(200, FEED)

    server.pages["/feed"] = look_at_the_client
    define("paid", f"URL={server.url.replace('//', '//me:secret@')}/feed?key=secret").chmod(0o600)
    said = lab.ok("update", "paid")
    for line in (f"Uid:\t{NOBODY}\t{NOBODY}\t{NOBODY}", f"CapPrm:\t{0:016}", "NoNewPrivs:\t1"):
        assert line in seen[0]
    assert server.requests[0].headers["Authorization"] == "Basic bWU6c2VjcmV0"
    assert server.requests[0].path == "/feed?key=secret"
    files = list(STORE.glob("paid/*"))
    assert [path.stat().st_mode & 0o777 for path in files] == [0o600, 0o600]
    assert "secret" not in str([said, seen, sets.read_set("paid", 9).description, *map(Path.read_text, files)])


def test_download_that_never_ends_is_stopped(lab, server, monkeypatch):
    monkeypatch.setattr(fetching, "TIME_LIMIT", 1)
    server.pages["/feed"] = lambda request: request.rfile.read()
    define("feed", f"URL={server.url}/feed")
    with pytest.raises(Error, match="took longer than 1 second"):
        sets.fetch_missing("feed")


def test_match_and_select_belong_to_the_copy(lab, server):
    server.pages["/feed"] = "exit 192.0.2.1 a\nguard 192.0.2.2 b\n"
    define("part", f"URL={server.url}/feed", r"Match=^exit (\S+)")
    lab.ok("update", "part")
    assert members("part") == {"192.0.2.1"}
    define("part", f"URL={server.url}/feed", r"Match=^guard (\S+)")
    with pytest.raises(sets.NeverFetched):
        members("part")
    lab.ok("update", "part")
    assert members("part") == {"192.0.2.2"}


def test_error_page_is_not_an_empty_list(lab, server):
    define("quiet", f"URL={server.url}/feed", "Match=^127", "MayBeEmpty=yes")
    sets.fetch_missing("quiet")
    server.pages["/feed"] = lambda request: request.reply(200, "<h1>Back soon</h1>", Content_Type="text/html")
    assert "a web page with no addresses" in failed_update(lab, "quiet")
    assert len(members("quiet")) == 3


def json_lines(*objects):
    return "".join(f"{json.dumps(each)}\n" for each in objects)


METADATA = {"type": "metadata", "timestamp": 1727634153, "size": 82682, "records": 1, "copyright": "(c) 2024"}
LOOK_ALIKES = {
    "/www.cloudflare.com/ips-v4": "192.0.2.0/24",
    "/www.cloudflare.com/ips-v6": "2001:db8::/32",
    "/ip-ranges.amazonaws.com/ip-ranges.json": json.dumps(
        {
            "syncToken": "1",
            **{
                group: [
                    {key: wanted, "region": "GLOBAL", "service": "CLOUDFRONT_ORIGIN_FACING"},
                    {key: other, "region": "GLOBAL", "service": "EC2"},
                ]
                for group, key, wanted, other in [
                    ("prefixes", "ip_prefix", "192.0.2.0/24", "198.51.100.0/24"),
                    ("ipv6_prefixes", "ipv6_prefix", "2001:db8::/32", "3fff::/20"),
                ]
            },
        }
    ),
    "/api.github.com/meta": json.dumps({"hooks": ["192.0.2.0/24", "2001:db8::/32"], "actions": ["198.51.100.0/24"]}),
    "/www.spamhaus.org/drop/drop_v4.json": json_lines(
        {"cidr": "192.0.2.0/24", "sblid": "SBL1", "rir": "arin"}, METADATA
    ),
    "/www.spamhaus.org/drop/drop_v6.json": json_lines(
        {"cidr": "2001:db8::/32", "sblid": "SBL2", "rir": "arin"}, METADATA
    ),
    "/onionoo.torproject.org/summary": json.dumps(
        {
            "version": "8.0",
            "relays": [
                {"n": "one", "f": "0" * 40, "a": ["192.0.2.1", "[2001:db8::1]"], "r": True},
                {"n": "two", "f": "1" * 40, "a": ["192.0.2.2", "192.0.2.3"], "r": True},
            ],
            "bridges": [],
        }
    ),
}


@pytest.mark.parametrize("path", sorted(Path(definition.SHIPPED_FOLDER).glob("*.set")), ids=lambda path: path.stem)
def test_shipped_set_reads_its_publishers_format(server, path):
    with pytest.raises(sets.NeverFetched):
        members(path.stem)
    server.pages = LOOK_ALIKES
    (SETS / path.name).write_text(path.read_text().replace("URL=https://", f"URL={server.url}/"))
    sets.fetch_missing(path.stem)
    exits = {"192.0.2.1", "192.0.2.2", "192.0.2.3", "2001:db8::1"}
    assert members(path.stem) == (exits if path.stem == "tor-exits" else {"192.0.2.0/24", "2001:db8::/32"})


def test_countries_and_as_numbers_agree_with_the_database(lab):
    import location

    define("places", "Country=li", "ASN=AS3320", "AcceptOldData=yes")
    lab.ok("update", "places")
    found, database = sets.read_set("places", 10**6), location.open()
    networks = [*database.search_networks(country_codes=["LI"]), *database.search_networks(asns=[3320])]
    outsiders = 0
    for address in ["1.1.1.1", *(end for network in networks for end in (network.first_address, network.last_address))]:
        owner = database.lookup(address)
        is_member = owner.country_code == "LI" or owner.asn == 3320
        assert bool(found.locate(prefix(address))) == is_member, address
        outsiders += not is_member
    assert len(networks) > 100 and outsiders
    made = time.strftime("%Y-%m-%d", time.gmtime(database.created_at))
    assert f"data of {made}" in found.description[0] and "IPFire Project (CC BY-SA 4.0)" in found.description[0]
    assert (found.warnings, sets.problems("places")) == ([], [])
    define("nowhere", "Country=ZZ")
    assert "no such country" in failed_update(lab, "nowhere")


def test_update_follows_a_feed_and_a_host_name_when_they_are_due(lab, server):
    resolve("127.0.0.7 home.example")
    define("friends", f"URL={server.url}/feed", "Host=home.example")
    define("unused", f"URL={server.url}/unused")
    assert "run `alfwrapper update friends`" in lab.fails("check", "--allow", "@friends")
    lab.ok("update", "friends")
    lab.serve("--allow", "@friends")
    assert served("127.0.0.2") and served("127.0.0.7") and dropped("127.0.0.8") and dropped("127.0.0.9")

    resolve("127.0.0.8 home.example")
    server.pages["/feed"] = FEED.replace("127.0.0.2", "127.0.0.9")
    assert lab.ok("update") == ""
    let_time_pass(600)
    assert "web: reloaded" in lab.ok("update")
    assert served("127.0.0.8") and served("127.0.0.7")
    let_time_pass(600)
    assert "web: reloaded" in lab.ok("update")
    assert served("127.0.0.8") and dropped("127.0.0.7") and dropped("127.0.0.9") and len(server.requests) == 1
    let_time_pass(3 * 86400)
    assert [sets.TIMER in problem for problem in sets.problems("friends")] == [True, True]
    resolve()
    assert "cannot resolve" in failed_update(lab)
    assert "cannot resolve" in str(lab.status()["problems"])
    audit = lab.run("audit")
    assert audit.returncode == 1 and "cannot resolve" in audit.stdout
    assert served("127.0.0.9") and served("127.0.0.8") and dropped("127.0.0.2")
    assert {request.path for request in server.requests} == {"/feed"}


def test_stopped_services_set_stays_fresh_while_a_unit_names_it(lab, server):
    for name in ("named", "in-rules", "forgotten"):
        server.pages[f"/{name}"] = FEED
        define(name, f"URL={server.url}/{name}")
    lab.ok("update", "named", "in-rules", "forgotten")
    units, rules = Path("/etc/systemd/system"), lab.write("app.rules", "Deny=@in-rules\n")
    units.mkdir(parents=True, exist_ok=True)
    (units / "web.socket").write_text("[X-Alfwrapper]\nAllow=::1,@named\n#Deny=@forgotten\n")
    (units / "app.service").write_text(f"[Service]\nExecStart=alfwrapper run --rules {rules} -- app\n")
    let_time_pass(86400)
    server.requests.clear()
    lab.ok("update")
    assert sorted(request.path for request in server.requests) == ["/in-rules", "/named"]
    server.pages["/named"] = lambda request: request.reply(500)
    failed_update(lab, "named")
    audit = lab.run("audit")
    assert audit.returncode == 1 and "PROBLEM  @named" in audit.stdout and "@forgotten" not in audit.stdout


def test_failed_reload_stops_no_other_and_is_tried_again(lab, server):
    define("feed", f"URL={server.url}/feed")
    lab.ok("update", "feed")
    key = lab.key()
    lab.serve("--deny", "@feed", "--allow", "127.0.0.0/24", "--knock-key", key)
    lab.serve("--deny", "@feed", name="other", port=4243)
    key.write_text(f"# edited\n{(original := key.read_text())}")
    server.pages["/feed"] = f"{FEED}127.0.0.9\n"
    assert "web was not reloaded" in failed_update(lab, "feed")
    assert served("127.0.0.9") and dropped("127.0.0.9", 4243)
    assert "has changed since it was loaded" in str(lab.status()["problems"])
    key.write_text(original)
    assert lab.ok("update") == "web: reloaded; address entries: 6\n"
    assert dropped("127.0.0.9") and served("127.0.0.1") and not lab.status()["problems"]
    lab.serve("--deny", "@feed", name="late", port=4244)
    assert lab.ok("update") == ""


def test_plain_http_without_a_length_is_refused_since_a_cut_could_widen_an_entry(lab):
    server = start_server(lab)
    server.pages["/feed"] = "127.0.0.16/28\n"
    define("feed", f"URL={server.url}/feed")
    lab.ok("update", "feed")
    server.pages["/feed"] = lambda request: request.reply(200, "127.0.0.16/2", Content_Length=None)
    assert "send its length" in failed_update(lab, "feed")
    assert members("feed") == {"127.0.0.16/28"}


def test_update_does_not_start_a_dry_run_that_someone_left_in_the_rules(lab, server):
    define("feed", f"URL={server.url}/feed")
    lab.ok("update", "feed")
    rules = lab.write("web.rules", "Allow=@feed\n")
    lab.serve("--rules", rules)
    rules.write_text("Allow=@feed\nDryRun=yes\n")
    server.pages["/feed"] = f"{FEED}127.0.0.9\n"
    lab.ok("update", "feed")
    assert served("127.0.0.9") and dropped("127.0.0.8")
    lab.ok("reload", "web", "--force")
    server.pages["/feed"] = f"{FEED}127.0.0.10\n"
    assert "reloaded" in lab.ok("update", "feed") and served("127.0.0.8")


@pytest.mark.parametrize("suffix", ["txt", "json"])
def test_stored_file_of_a_later_version_is_refused_untouched(lab, server, suffix):
    define("feed", f"URL={server.url}/feed")
    lab.ok("update", "feed")
    (path,) = STORE.glob(f"feed/*.{suffix}")
    path.write_text(later := path.read_text().replace("version 1", "version 2").replace('"version": 1', '"version": 2'))
    server.pages["/feed"] = f"{FEED}127.0.0.9\n"
    assert "a later alfwrapper wrote this" in failed_update(lab, "feed") and path.read_text() == later


def test_feed_cannot_open_a_closed_port(lab, server):
    define("feed", f"URL={server.url}/feed", "MayBeEmpty=yes")
    lab.ok("update", "feed")
    lab.serve("--allow", "@feed", "--allow", "127.0.0.1")
    lab.serve("--allow", "@feed", name="only", port=4243)
    server.pages["/feed"] = ""
    lab.ok("update", "feed")
    assert served("127.0.0.1") and dropped("127.0.0.2") and dropped("127.0.0.2", 4243)
    server.pages["/feed"] = "0.0.0.0/0\n"
    assert "every IPv4 address" in failed_update(lab, "--accept", "feed")
    server.pages["/feed"] = "0.0.0.0/1\n128.0.0.0/2\n192.0.0.0/3\n"
    assert "half or more" in failed_update(lab, "feed")
    assert "was not reloaded" in lab.run("update", "--accept", "feed").stderr
    assert served("127.0.0.1") and dropped("127.0.0.2") and dropped("127.0.0.2", 4243)


def test_stalled_feed_does_not_hold_up_another(lab, server):
    release = threading.Event()
    lab.callback(release.set)
    server.pages["/slow"] = FEED
    define("slow", f"URL={server.url}/slow")
    define("quick", f"URL={server.url}/feed")
    lab.ok("update", "slow", "quick")
    lab.serve("--deny", "@slow @quick")
    server.pages = {"/slow": lambda request: release.wait(60), "/feed": f"{FEED}127.0.0.9\n"}
    update = lab.spawn("update", "slow", "quick")
    eventually(lambda: dropped("127.0.0.9"), 25)
    assert update.poll() is None and served("127.0.0.1")
    release.set()
    assert update.wait(30) == 1


def test_user_has_their_own_sets_and_may_read_roots_copies(lab, server):
    define("shared", f"URL={server.url}/feed")
    define("mine", "Address=127.0.0.5")
    subprocess.run(
        ["sh", "-c", "umask 077; exec /usr/bin/python3 -m alfwrapper update shared"], env=lab.environment, check=True
    )
    server.pages["/mine"] = "127.0.0.6\n"
    lab.write("config/alfwrapper/sets/mine.set", f"[Set]\nURL={server.url}/mine\n")
    how = {"user": USER, "env": {"XDG_CONFIG_HOME": f"{lab.folder}/config"}}
    lab.ok("update", "mine", **how)
    assert os.listdir(lab.folder / f"state/{USER}/alfwrapper/sets/mine") and not (STORE / "mine").exists()

    Broker(lab)
    lab.serve("--allow", "@mine @shared", **how)
    assert served("127.0.0.6") and served("127.0.0.2") and dropped("127.0.0.5")
    server.pages["/feed"] = f"{FEED}127.0.0.9\n"
    assert "reloaded" not in lab.ok("update", "shared")
    assert "web: reloaded" in lab.ok("update", **how)
    assert served("127.0.0.9")
