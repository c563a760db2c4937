"""Host=, against a DNS server on the lab's loopback."""

# ruff: noqa: F811

import socket
import socketserver
import struct
import threading
from pathlib import Path

import pytest
from lab import dropped, served, sh
from test_sets import certificate, define, failed_update, let_time_pass, members, private_etc, resolve  # noqa: F401

from alfwrapper.addresses import sets
from alfwrapper.addresses.prefixes import from_code

MINUTE, HOUR, DAY = 60, 3600, 86400
A, AAAA, SERVER_FAILURE, NO_SUCH_NAME = 1, 28, 2, 3
HOME = {A: "127.0.0.7", AAAA: "2001:db8::7"}


class Resolver(socketserver.BaseRequestHandler):
    """A name's record of a type is an address, or the number of an error."""

    def handle(self):
        query, sock = self.request
        labels, at = [], 12
        while query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]].decode())
            at += query[at] + 1
        kind = int.from_bytes(query[at + 1 : at + 3], "big")
        records = self.server.names.get(".".join(labels))
        record = NO_SUCH_NAME if records is None else records.get(kind, 0)
        answer = b""
        if isinstance(record, str):
            data = socket.inet_pton(socket.AF_INET if kind == A else socket.AF_INET6, record)
            answer, record = struct.pack("!HHHIH", 0xC00C, kind, 1, 0, len(data)) + data, 0
        header = query[:2] + struct.pack("!5H", 0x8580 | record, 1, bool(answer), 0, 0)
        sock.sendto(header + query[12 : at + 5] + answer, self.client_address)


def use_resolver(address, search=""):
    Path("/etc/resolv.conf").unlink(missing_ok=True)
    Path("/etc/resolv.conf").write_text(f"nameserver {address}\nsearch {search or '.'}\n")


@pytest.fixture
def names(lab, private_etc):
    dns = lab.enter_context(socketserver.UDPServer(("127.0.0.1", 53), Resolver))
    dns.names = {"home.example": dict(HOME)}
    threading.Thread(target=dns.serve_forever, args=(0.01,), daemon=True).start()
    lab.callback(dns.shutdown)
    use_resolver("127.0.0.1")
    sh("sed -i 's/^hosts:.*/hosts: files dns/' /etc/nsswitch.conf")
    define("home", "Host=home.example")
    lab.ok("update", "home")
    assert members("home") == set(HOME.values())
    return dns.names


def denied(name):
    return {str(from_code(v, code)) for v, codes in sets.read_set(name).codes_to_deny.items() for code in codes}


def test_name_that_is_gone_lapses_after_a_day_and_its_service_still_starts(lab, names):
    lab.serve("--allow", "@home", "--allow", "127.0.0.1")
    lab.serve("--deny", "@home", name="others", port=4244)
    del names["home.example"]
    let_time_pass(90 * DAY)  # The machine was switched off, which does not count.
    assert "its last addresses lapse at" in failed_update(lab)
    let_time_pass(23 * HOUR)
    assert "it has no address" in failed_update(lab) and served("127.0.0.7")
    let_time_pass(HOUR)
    assert "have lapsed" in failed_update(lab) and "have lapsed" in str(lab.status()["problems"])
    assert dropped("127.0.0.7") and dropped("2001:db8::7") and served("127.0.0.1")
    assert dropped("127.0.0.7", 4244) and served("127.0.0.1", 4244)
    assert "have lapsed" in lab.serve("--allow", "@home", name="late", port=4243).said()
    assert dropped("127.0.0.7", 4243) and dropped("127.0.0.8", 4243)
    assert (members("home"), denied("home")) == (set(), set(HOME.values()))

    names["home.example"] = {A: "127.0.0.8"}
    lab.ok("update", "home")
    assert served("127.0.0.8", 4243) and dropped("127.0.0.7", 4243)
    assert (denied("home"), sets.problems("home")) == ({"127.0.0.8"}, [])


def test_resolver_that_is_down_locks_nobody_out_for_a_month(lab, names):
    use_resolver("127.0.0.2")
    for days, expected in (0, set(HOME.values())), (29, set(HOME.values())), (1, set()):
        let_time_pass(days * DAY)
        assert "no answer about IPv4 or IPv6" in failed_update(lab, "home")
        assert (members("home"), denied("home")) == (expected, set(HOME.values()))


@pytest.mark.parametrize(("kind", "family"), [(A, "IPv4"), (AAAA, "IPv6")])
def test_failed_query_beside_a_good_one_keeps_its_familys_addresses(lab, names, kind, family):
    names["home.example"][kind] = SERVER_FAILURE
    for _ in range(2):
        assert f"no answer about {family};" in failed_update(lab, "home")
        assert members("home") == set(HOME.values())
        let_time_pass(2 * DAY)


def test_earlier_addresses_stay_for_ten_minutes_whatever_the_refresh_time(lab, names):
    define("home", "Host=home.example", "Refresh=1d")
    lab.serve("--allow", "@home")
    names["home.example"] = {A: "127.0.0.8"}
    lab.ok("update", "home")
    let_time_pass(9 * MINUTE)
    assert lab.ok("update") == "" and served("127.0.0.7") and served("127.0.0.8")
    let_time_pass(MINUTE)
    lab.ok("update")
    assert dropped("127.0.0.7") and dropped("2001:db8::7") and served("127.0.0.8")
    assert denied("home") == {"127.0.0.8"}


def test_name_that_may_be_empty_goes_without_a_failure(lab, names):
    define("home", "Host=home.example", "MayBeEmpty=yes")
    names["home.example"] = {A: "0.0.0.0"}
    lab.ok("update", "home")
    let_time_pass(10 * MINUTE)
    lab.ok("update", "home")
    assert (denied("home"), sets.problems("home")) == (set(), [])


def test_missing_family_comes_from_no_other_name(lab, names):
    names.update({"four.example": {A: "127.0.0.4"}, "four.example.corp.example": {AAAA: "2001:db8::bad"}})
    use_resolver("127.0.0.1", "corp.example")
    resolve("127.0.0.5 home.example")
    define("others", "Host=four.example home.example")
    lab.ok("update", "others")
    assert members("others") == {"127.0.0.4", "127.0.0.5"}


def test_international_name_is_not_taken_for_its_idna_2003_twin(lab, names):
    names.update({"xn--strae-oqa.example": {A: "127.0.0.8"}, "strasse.example": {A: "127.0.0.9"}})
    define("street", "Host=Straße.example")
    lab.ok("update", "street")
    assert members("street") == {"127.0.0.8"}
    define("snow", "Host=☃.example")
    assert "not a valid international name" in failed_update(lab, "snow")


def test_international_name_that_the_last_release_stored_is_read_and_then_corrected(lab, names, last_release):
    names.update({"xn--strae-oqa.example": {A: "127.0.0.8"}, "strasse.example": {A: "127.0.0.9"}})
    define("street", "Host=straße.example")
    lab.ok("update", "street", env={"PYTHONPATH": str(last_release)})
    assert members("street") == {"127.0.0.9"}
    for _ in range(2):
        lab.ok("update", "street")
        let_time_pass(10 * MINUTE)
    assert members("street") == {"127.0.0.8"}
