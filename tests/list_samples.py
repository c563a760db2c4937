"""Seeded list files, in the forms that people publish and save."""

import csv
import gzip
import io
import ipaddress
import json

NOTES = ["office", "K\xf6ln", "AS64500", "DE", "NO", "mail relay", "2026-01-02", "Example, Ltd", "R7", "", "12:30:45"]
ODD_CELLS = [
    *("", " ", "-", "to", "/", "no", "not", "1", "24", "7", "256", "/24", "/3", "+9", "len=24", "9 hosts", "(8)"),
    *("deny", "!x", "a except b", "deny all", "#", "a # b", "a // b", "//", '"', '"a', "'", "a,deny", "a;b", "a\tb"),
    *("255.255.255.0", "10.0.0.1", "10.0.0.0/8", "10.0.0.9/8", "10.0.0.1-10.0.0.9", "10.0.0.1-", "10.0.0.1/", "::1"),
    *("::ffff:10.0.0.1", "10.0.0.1-10.0.0.2-10.0.0.3", "25.12.2026", "a\nb", "10.0.0.1 x", "fileserver", "\x1a"),
    *("revoked", "x # revoked", "# blocked", "allowed", "blocked today", "until 2020-01-01", "NO", "0;", "~~a~~", "a:"),
]
EXTRA_NAMES = ["note", "city", "count", "status", "ipv6", "exclude", "end", "mask", "expires", "enabled"]


def networks(rng, count):
    def one():
        bits, kind = rng.choice([(32, ipaddress.IPv4Network)] * 3 + [(128, ipaddress.IPv6Network)])
        return kind((rng.randrange(1 << bits - 3, 6 << bits - 3), rng.choice([bits, rng.randint(8, bits)])), False)

    return [one() for _ in range(count)]


def spelled(rng, network):
    spellings = [str(network), network.exploded.upper(), f"{network[0]}-{network[-1]}", f"{network[0]} - {network[-1]}"]
    if network.num_addresses == 1:
        spellings += [str(network[0])] * 4
    if network.version == 4:
        spellings.append(network.with_netmask)
    return rng.choice(spellings)


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def sound_file(rng):
    """A file's bytes, and the networks that its author meant."""
    meant = networks(rng, rng.choice([3, 5, 40, 300]))
    entry = rng.choice([str, lambda network: spelled(rng, network)])
    names, cells = rng.choice(
        [
            ([rng.choice(["ip", "Network", "cidr", "ip_prefix"])], lambda network: [entry(network)]),
            (["first_ip", "last_ip"], lambda network: [str(network[0]), str(network[-1])]),
            (["address", rng.choice(["bits", "cidr"])], lambda network: [str(network[0]), network.prefixlen]),
            (["ip", "netmask"], lambda network: [str(network[0]), str(network.netmask)]),
        ]
    )
    before, after = rng.sample(["name", "id"], rng.randint(0, 1)), rng.sample(["note", "city"], rng.randint(0, 2))
    rows = [[*rng.choices(NOTES, k=len(before)), *cells(one), *rng.choices(NOTES, k=len(after))] for one in meant]
    names = before + names + after
    objects = [dict(zip(names, row)) for row in rows]
    dialect = {"delimiter": rng.choice(",;\t|"), "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])}
    tail = rng.choice(["", " # was 10.0.0.1", " ; R7", "\tDE", " mail relay", ",office"])
    text = rng.choice(
        [
            rng.choice(["", "# a feed\n\n"]) + "".join(f"{entry(network)}{tail}\n" for network in meant),
            rng.choice(["", "Partners\n\n", "# exported\n"]) + as_csv([names, *rows], **dialect),
            "# " + as_csv([names, *rows]),
            json.dumps({"version": 3, "data": objects}, indent=rng.choice([None, 1])),
            "\n".join(map(json.dumps, objects)),
            json.dumps({"list": list(map(entry, meant))}),
        ]
    )
    data = text.replace("\n", rng.choice(["\n", "\r\n"])).encode(rng.choice(["utf-8", "utf-16", "utf-32", "latin-1"]))
    return rng.choice([data, data, gzip.compress(data, mtime=0)]), meant


def odd_table(rng):
    """A regular table, as text or JSON, in which one cell is something else."""
    names, cells = rng.choice(
        [
            (["ip"], ["{}.1"]),
            (["net"], ["{}.0/24"]),
            (["value"], ["{}.1-{}.9"]),
            (["start", "end"], ["{}.1", "{}.9"]),
            (["ip", "cidr"], ["{}.0", "24"]),
        ]
    )
    extra = rng.sample(EXTRA_NAMES, rng.choice([0, 1, 1, 2]))
    fill = rng.choices(["DE", "DE", "1", "3", "", "YES", "2999-01-01"], k=len(extra))
    rows = [[cell.replace("{}", f"10.0.{index}") for cell in cells] + fill for index in range(12)]
    names = names + extra
    rng.choice(rows)[rng.randrange(len(names))] = rng.choice(ODD_CELLS)
    if rng.random() < 0.2:
        names, rows = names[::-1], [row[::-1] for row in rows]
    head = rng.choice([[], [names]])
    delimiter = rng.choice([",", ";", "\t", " ", ", ", " ; "])
    return rng.choice(
        [
            "\n".join(map(delimiter.join, head + rows)),
            as_csv(head + rows, delimiter=delimiter.strip(" ") or ",", quoting=rng.choice([0, csv.QUOTE_ALL])),
            json.dumps([dict(zip(names, row)) if names[1:] else row[0] for row in rows], indent=1),
        ]
    )
