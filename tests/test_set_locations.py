"""Country= and ASN=. In the lab, the publisher's name leads to a server on loopback."""

# ruff: noqa: F811

import lzma
import time
from pathlib import Path

import location
import pytest
from lab import dropped, served, sh
from test_sets import (  # noqa: F401
    STORE,
    certificate,
    define,
    failed_update,
    members,
    private_etc,
    resolve,
    start_server,
)

from alfwrapper.addresses import sets
from alfwrapper.addresses.sets import definition

PAGE = "/databases/1/location.db.xz"
SYSTEM = Path(location.DATABASE_PATH)
PACKAGED = SYSTEM.resolve()


@pytest.fixture
def publisher(lab, private_etc, certificate):
    """The system has no database, and trusts the key `ours`."""
    sh(f"mount -t tmpfs -o mode=755 tmpfs {SYSTEM.parent}")
    lab.callback(sh, f"umount {SYSTEM.parent}")
    for name in ("ours", "another"):
        sh(f"openssl ecparam -genkey -name secp521r1 -noout -out {lab.folder}/{name}")
    sh(f"openssl ec -in {lab.folder}/ours -pubout -out {SYSTEM.parent}/signing-key.pem 2>/dev/null")
    resolve("127.0.0.1 location.ipfire.org")
    return start_server(lab, certificate, 443)


def database(lab, network, key="ours"):
    with open(lab.folder / key) as file:
        writer = location.Writer(file)
    writer.vendor, writer.description, writer.license = "Tests", "Made up", "None"
    country = writer.add_country("DE")
    country.continent_code, country.name = "EU", "Germany"
    for each in map(writer.add_network, (network, "2001:db8::/48")):
        each.country_code, each.asn = "DE", 64500
    writer.write(str(lab.folder / "made.db"))
    return (lab.folder / "made.db").read_bytes()


def test_one_signed_download_serves_all_sources_and_a_bad_one_changes_nothing(lab, publisher):
    older = lzma.compress(database(lab, "127.0.0.32/29"))
    made = location.Database(str(lab.folder / "made.db")).created_at
    time.sleep(max(0, made + 1.1 - time.time()))  # A database's date has whole seconds.
    publisher.pages[PAGE] = lzma.compress(database(lab, "127.0.0.8/29"))
    define("places", "Country=de", "ASN=64500")
    lab.ok("update", "places")
    lab.serve("--allow", "@places")
    assert served("127.0.0.8") and dropped("127.0.0.16") and len(publisher.requests) == 1
    lab.ok("update", "places")
    assert publisher.requests[-1].status == 304

    define("one", "Country=DE")
    for page, cause in [
        (lzma.compress(database(lab, "127.0.0.16/29", "another")), "signature"),
        (lzma.compress(b"no database"), "signature"),
        (lzma.compress(database(lab, "127.0.0.16/29"))[:-9], "damaged"),
        (b"<html>", "damaged"),
        (older, "older than"),
    ]:
        publisher.pages[PAGE] = page
        assert cause in failed_update(lab, "one") and cause in sets.problems("one")[0]
        assert members("one") == {"127.0.0.8/29", "2001:db8::/48"}

    publisher.pages[PAGE] = lzma.compress(database(lab, "127.0.0.16/29"))
    lab.ok("update", "places")
    assert served("127.0.0.16") and dropped("127.0.0.8")


def test_system_database_that_is_current_needs_no_download(lab, publisher):
    SYSTEM.write_bytes(database(lab, "127.0.0.8/29"))
    define("places", "Country=DE")
    lab.ok("update", "places")
    assert "127.0.0.8/29" in members("places") and not publisher.requests


def test_shipped_key_verifies_the_publishers_database():
    with open(f"{definition.SHIPPED_FOLDER}/ipfire-location.pem") as key:
        assert location.Database(str(PACKAGED)).verify(key)


def test_old_data_is_refused_unless_accepted_and_stops_no_service_that_has_it(lab, publisher, last_release):
    assert time.time() - location.Database(str(PACKAGED)).created_at > 366 * 86400
    SYSTEM.symlink_to(PACKAGED)
    publisher.pages[PAGE] = lambda request: request.reply(404)
    define("new", "Country=LI")
    assert "add AcceptOldData=yes" in failed_update(lab, "new") and not list(STORE.glob("new/*.txt"))
    define("new", "Country=LI", "AcceptOldData=yes")
    lab.ok("update", "new")
    assert members("new") and not sets.problems("new")

    define("stored", "Country=LI")
    lab.ok("update", "stored", env={"PYTHONPATH": str(last_release)})
    assert "over a year" in lab.serve("--allow", "@stored 127.0.0.1").said()
    assert served("127.0.0.1") and dropped("127.0.0.2")
    assert "over a year" in str(lab.status()["problems"]) and "over a year" in failed_update(lab)
    assert members("stored") == members("new")
