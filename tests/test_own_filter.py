"""Users' C, and the form of the command line that starts with it."""

import os
from pathlib import Path

import pytest
from as_unit import in_service
from lab import PORT, client, connect, dropped, echoes, eventually, served, sh, tap

from alfwrapper.bpf.compiler.cache import Cache

EVEN_PORTS = """
#include "alfwrapper.h"
int filter(struct __sk_buff *skb) { return alf_source_port(skb) % 2 ? ALF_DROP : ALF_PASS; }
"""

TYPED = """
#include <bcc/proto.h>
#include "parts/types.h"
#include "parts/types.h"
/*
#include "nowhere.h"
*/
int filter(struct __sk_buff *skb)
{
    u8 *cursor = (u8 *)-0x200000;
    struct ethernet_t *ethernet = cursor_advance(cursor, sizeof(*ethernet));
    if (ethernet->type != 0x86dd) {
        struct address4 from = {load_word(skb, -0x100000 + 12)};
        int *credit = credits.lookup(&from);
        return credit && *credit == -5 ? -1 : 0;
    }
    struct ip6_t *ip = cursor_advance(cursor, sizeof(*ip));
    struct index first = {0};
    struct subnet6 *subnet = subnets.lookup(&first);
    return subnet && subnet->prefix == 64 && subnet->address.high == ip->src_hi && !subnet->address.low ? -1 : 0;
}
"""
TYPES = """#pragma once
struct index { u32 n; } __attribute__((packed));
struct address4 { u32 n; } __attribute__((packed));
struct address6 { u64 high, low; } __attribute__((packed));
struct subnet6 { struct address6 address; u8 prefix; } __attribute__((packed));
BPF_HASH(subnets, struct index, struct subnet6);
BPF_HASH(credits, struct address4, int, 2);
"""


def test_subnets_filter_takes_more_than_23(lab):
    sets = [f"--set=allow6,{n},2001:db8:{n:x}::/48" for n in range(300)]
    lab.start(*sets, "--set", "allow4,7,127.0.1.0/24", "--", "filters/subnets.c")
    assert served("2001:db8:12b::1") and served("2001:db8::1") and served("127.0.1.5")
    assert dropped("2001:db8:12c::") and dropped("127.0.2.5")


def test_interfaces_filter_takes_more_than_106(lab):
    sh("for n in $(seq 60); do echo link add a$n type veth peer b$n; done | ip -batch -")
    other = lab.neighbour()
    names = [f"{side}{n}" for n in range(1, 61) for side in "ab"] + ["veth0"]
    sets = [f"--set=interfaces,{index},{name}" for index, name in enumerate(names)]
    lab.start("--address=0.0.0.0", "--port", 53, "--type", "SOCK_DGRAM", *sets, "interfaces.c", "--")
    assert dropped("127.0.0.1", 53, udp=True)
    with other.entered():
        assert served("10.1.0.2", 53, udp=True, to="10.1.0.1")


@pytest.mark.parametrize("source", ["127.0.0.2", "2001:db8::2"])
def test_knocking_filter_opens_to_the_right_order_only(lab, source):
    lab.start("--set", "ports,0,7000", "--set", "ports,1,9000", "--set", "ports,2,8000", "knocking.c")
    for port in (7000, 8000, 9000):
        tap(source, source_port=port)
    assert dropped(source)
    for port in (7000, 7000, 9000, 9000, 8000):
        tap(source, source_port=port)
    assert served(source) and dropped("127.0.0.3")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("knocking.c", "sequence is missing"),
        ("--set ports,1,7000 knocking.c", "has a gap"),
        ("--set ports,0,7000 --set ports,0,7001 knocking.c", "set twice"),
        ("--set ports,0,70000 knocking.c", "1 to 65535"),
        ("--set allow,0,::1 subnets.c", "no map allow; it has"),
        ("--set allow6,0,10.0.0.0/8 subnets.c", "takes IPv6"),
        ("--set allow6,0 subnets.c", "MAP,KEY,VALUE"),
        ("--set interfaces,0,nosuch0 interfaces.c", "no interface nosuch0"),
        ("--type SOCK_RAW subnets.c", "invalid choice"),
        ("missing.c", "No such file"),
    ],
)
def test_bad_input_gets_one_line_and_no_program(lab, words, cause):
    assert cause in lab.fails(*words.split(), "echo", "started")


def test_set_parses_by_c_type_with_includes_and_proto_h(lab):
    lab.write("own/parts/types.h", TYPES)
    path = lab.write("own/typed.c", TYPED)
    lab.start("--set", "subnets,0,2001:db8:0:7::/64", "--set", "credits,127.0.0.2,-5", path)
    assert served("2001:db8:0:7::9") and served("127.0.0.2")
    assert dropped("2001:db8:0:8::9") and dropped("127.0.0.3")
    assert "32-bit" in lab.fails("--set", "credits,127.0.0.2,4000000000", path, "true")
    assert "holds 2 entries" in lab.fails(*(f"--set=credits,127.0.0.{n},1" for n in range(3)), path, "true")


def test_change_to_an_included_file_is_not_hidden_by_the_cache(lab):
    path = lab.write("own.c", '#include "verdict.h"\nint filter(struct __sk_buff *skb) { return VERDICT; }')
    for port, verdict in ((1001, -1), (1002, 0)):
        lab.write("verdict.h", f"#define VERDICT {verdict}")
        lab.start("--port", port, path)
    assert served("::1", 1001) and dropped("::1", 1002)


def test_own_filter_runs_last_and_on_every_packet(lab):
    text = "int filter(struct __sk_buff *skb) { return load_byte(skb, skb->len - 1) == '!' ? 0 : -1; }"
    service = lab.serve("--allow", "127.0.0.2", "--filter", lab.write("own.c", text))
    assert dropped("127.0.0.3")
    with connect("127.0.0.2") as sock:
        assert echoes(sock)
        sock.send(b"stop!")
        assert served("127.0.0.2", udp=True)
        assert b"stop!" not in [data for _, data in service.seen()] and lab.drops().keys() == {"unlisted", "filter"}


def test_dry_run_covers_the_own_filter(lab):
    lab.serve("--dry-run", "--filter", lab.write("own.c", "int filter(struct __sk_buff *skb) { return 0; }"))
    assert served("::1", udp=True) and lab.drops() == {"filter": 1}


def test_compiler_error_names_the_included_file_and_line(lab):
    lab.write("part.h", "\n\nstatic int broken(void) { return nope; }\n")
    lab.write("own.c", '#include "part.h"\n' + EVEN_PORTS)
    assert "part.h:3:34: use of undeclared identifier 'nope'" in lab.fails("own.c", "echo", "started")
    lab.write("own.c", "int other(struct __sk_buff *skb) { return 0; }")
    assert "no entry function" in lab.fails("own.c", "echo", "started")


def test_verifier_error_names_the_file_and_line(lab):
    text = '#include "alfwrapper.h"\nBPF_HASH(m, u32, u32);\nint filter(struct __sk_buff *skb) {\n'
    lab.write("own.c", text + "  u32 key = 0;\n  u32 *value = m.lookup(&key);\n  return *value;\n}\n")
    done = lab.run("own.c", "echo", "started")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 2)
    assert "own.c:6: " in done.stderr and "against NULL" in done.stderr


def test_filter_too_large_to_attach_gets_a_fix_that_works(lab):
    steps = "".join(f"x = x * {2 * n + 3} ^ x >> 7;" for n in range(900))
    lab.write("own.c", f"int filter(struct __sk_buff *skb) {{ u64 x = skb->len; {steps} return x | 1 << 30; }}")
    sh(lab.fails("own.c", "echo", "started").split("`")[1])
    lab.start("own.c")
    assert served("::1", PORT)


def test_set_that_overflows_an_lru_map_is_an_error(lab):
    lab.write("own.c", 'BPF_TABLE("lru_hash", u32, u32, few, 2);\n' + EVEN_PORTS)
    assert "enlarge it" in lab.fails(*(f"--set=few,{n},1" for n in range(4)), "own.c", "id")


@pytest.mark.parametrize("how", [{}, {"user": 1234, "caps": ["bpf"]}], ids=["root", "CAP_BPF"])
def test_filter_can_use_the_documented_stack_behind_stock_rules(lab, how):
    text = """
    #include "alfwrapper.h"
    int filter(struct __sk_buff *skb)
    {
        volatile u64 words[368 / 8];
        words[0] = skb->len;
        asm volatile("" : : "r"(words) : "memory");
        return words[0] < 1000 ? ALF_PASS : ALF_DROP;
    }
    """
    lab.write("own.c", text)
    lab.serve("--allow", "127.0.0.2", "--filter", "own.c", **how)
    assert served("127.0.0.2") and served("127.0.0.2", udp=True) and dropped("127.0.0.3")
    with client("127.0.0.2", udp=True) as sock:
        sock.sendto(bytes(1000), ("127.0.0.1", PORT))
    assert served("127.0.0.2", udp=True)
    assert lab.status("1234/web" if how else "web")["dropped"]["filter"] == 1


def counts(lab, name="web"):
    status = lab.status(name)
    return {"passed": status["passed"], **{reason: count for reason, count in status["dropped"].items() if count}}


@pytest.mark.parametrize("dry_run", [False, True], ids=["enforced", "dry run"])
def test_each_packet_is_counted_once_even_after_a_read_past_its_end(lab, dry_run):
    text = "int filter(struct __sk_buff *skb) { return load_byte(skb, 8 + 3) == '!' ? 0 : -1; }"
    words = ["--dry-run"] if dry_run else []
    service = lab.serve("--deny", "127.0.0.3", "--filter", lab.write("own.c", text), *words)
    for source, data in (("127.0.0.2", b"abc"), ("127.0.0.2", b"abc!"), ("127.0.0.3", b"abc!"), ("127.0.0.3", b"abcd")):
        tap(source, udp=True, data=data)
    assert served("127.0.0.2", udp=True)
    assert counts(lab) == {"passed": 1, "filter": 2, "denied": 2} and len(service.seen()) == (5 if dry_run else 1)


@pytest.mark.parametrize("how", [{}, {"user": 1234, "caps": ["bpf"]}], ids=["root", "CAP_BPF"])
def test_loads_and_safe_reads_agree_at_every_header(lab, how):
    """The datagram names an offset, and the word that must be there."""
    text = """
    #include "alfwrapper_read.h"
    int filter(struct __sk_buff *skb)
    {
        int at = load_word(skb, 8);
        u64 word = load_word(skb, 12);

        if (alf_read32(skb, at) < 0)
            return word == 0xbad && alf_read8(skb, skb->len) == -1 ? ALF_PASS : ALF_DROP;
        if (alf_read32(skb, at) != word || alf_read16(skb, at) != word >> 16 || alf_read8(skb, at) != word >> 24)
            return ALF_DROP;
        if (load_half(skb, ALF_LINK + 12) != 0x0800 || load_byte(skb, ALF_NETWORK) != 0x45)
            return ALF_DROP;
        return load_word(skb, at) == word && load_half(skb, at + 2) == (u16)word ? ALF_PASS : ALF_DROP;
    }
    """
    service = lab.start("run", "--listen", f"udp:{PORT}", "--filter", lab.write("own.c", text), "--", **how)
    network, link = -0x100000, -0x200000
    good = [(8, 8), (network + 12, 0x7F000002), (link + 26, 0x7F000002), (13, 0xBAD), (network + 99, 0xBAD)]
    sent = [at.to_bytes(4, "big", signed=True) + word.to_bytes(4, "big") for at, word in [(8, 9), (13, 0), *good]]
    for data in sent:
        tap("127.0.0.2", udp=True, data=data)
    eventually(lambda: len(service.seen()) >= len(good))
    assert [data for _, data in service.seen()] == sent[2:]


def test_filter_may_use_the_names_of_the_safe_reads_and_cut_a_packet(lab):
    text = """
    #include "alfwrapper.h"
    ALF_INLINE int alf_read(int alf_payload_offset) { return alf_payload_offset + 2; }
    BPF_ARRAY(pause, u8, 1);
    int filter(struct __sk_buff *skb) { return alf_read(8); }
    """
    service = lab.serve("--filter", lab.write("own.c", text))
    tap("127.0.0.2", udp=True, data=b"abcd")
    assert eventually(service.seen) == [("127.0.0.2", b"ab")]


def test_filter_with_standard_headers_is_compiled_once(lab):
    includes = "".join(f"#include <{name}.h>\n" for name in ("stdint", "stddef", "stdbool", "stdarg"))
    lab.write("own.c", includes + f"int filter(struct __sk_buff *skb) {{ return UINT32_MAX; }} // {lab.folder}")
    lab.ok("own.c", "true")
    # The compiler does not fit into this limit, so the second start works only from the cache.
    limit = ["prlimit", "--as=120000000"]
    assert lab.ok("own.c", "echo", "started", before=limit) == "started\n"
    lab.write("own.c", f"{EVEN_PORTS} // {lab.folder}")
    assert "the compiler ran out of memory" in lab.fails("own.c", "true", before=limit)


def test_errors_name_a_line_that_the_file_has(lab):
    lab.write("own.c", "int filter(struct __sk_buff *skb)\n{\n    if (skb->len) {\n        return 0;\n}\n")
    assert "own.c:5:" in lab.fails("own.c", "true")
    lines = ["BPF_HASH(m, u32, u32);", "int filter(struct __sk_buff *skb) {", "u32 k = 0;", "m.update(&k,", "&k);"]
    lab.write("own.c", "\n".join([*lines, "return nope;", "}", ""]))
    assert "own.c:6:" in lab.fails("own.c", "true")


def test_full_cache_keeps_no_drafts(lab):
    folder = Path(lab.folder, "cache")
    sh(f"mkdir {folder}; mount -t tmpfs -o size=16k,mode=755 tmpfs {folder}")
    lab.callback(sh, f"umount {folder}")
    (folder / ".abandoned").write_bytes(bytes(12000))
    os.utime(folder / ".abandoned", (0, 0))
    cache = Cache(str(folder), 0)
    cache.write("small", bytes(8000), public=True)
    cache.write("large", bytes(50000), public=True)
    assert os.listdir(folder) == ["small"] and cache.read("small") == bytes(8000)


def test_check_compiles_and_verifies_the_filter_and_its_entries(lab):
    def check(text, *words, **how):
        return lab.run("check", "--filter", lab.write("own.c", text), *words, **how)

    with_map = "BPF_HASH(m, u32, u32);\nint filter(struct __sk_buff *skb) { u32 k = 0; return %s; }"
    good, unsafe = with_map % "m.lookup(&k) ? -1 : 0", with_map % "*(u32 *)m.lookup(&k)"
    assert check(good, "--set", "m,1,2").stdout.endswith("\nok\n")
    for how in ({}, {"user": 1234}):
        for text, words, cause in (
            ("this is not C", [], "own.c:1:"),
            ("BPF_HASH(m, u32, u32);", [], "no entry function"),
            (good, ["--set", "nosuch,1,2"], "no map nosuch"),
        ):
            done = check(text, *words, **how)
            assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr
    assert "32-bit" in check(good, "--set", "m,x,2").stderr and "verifier refused" in check(unsafe).stderr
    assert "were not checked: the maps" in check(unsafe, user=1234).stdout
    assert "works on UDP sockets only" in check(f"#if ALF_TCP\n#error datagrams\n#endif\n{good}").stdout


def test_check_takes_ports_and_says_how_lists_were_read(lab):
    lines = lab.ok("check", "--port", "80:tcp", "--deny-file", lab.write("bad.txt", "192.0.2.1\n")).splitlines()
    assert lines[0].startswith("[80:tcp] DenyFile=") and lines[1].startswith(f"{lab.folder}/bad.txt: ")


# Each passes packets from even ports, and has no result for the others. The number is the line of the fault.
EVEN = "alf_source_port(skb) % 2 == 0"
WITHOUT_RESULT = {
    "filter": (4, f"int filter(struct __sk_buff *skb) {{\n\tif ({EVEN}) return ALF_PASS;\n/* é */}}\n"),
    "helper": (
        3,
        "BPF_HASH(seen, u32, u32);\n"
        f"ALF_INLINE int is_bad(struct __sk_buff *skb) {{ seen.increment(1); if ({EVEN}) return 0; }}\n"
        "int filter(struct __sk_buff *skb) { return is_bad(skb) ? ALF_DROP : ALF_PASS; }\n",
    ),
    "macro": (2, f"#define F(name) int name(struct __sk_buff *skb) {{ if ({EVEN}) return ALF_PASS; }}\nF(filter)\n"),
}


@pytest.mark.parametrize(("line", "text"), WITHOUT_RESULT.values(), ids=WITHOUT_RESULT)
def test_path_without_a_return_is_refused_and_in_a_unit_it_drops(lab, last_release, line, text):
    lab.write("own.c", f'#include "alfwrapper.h"\n{text}')
    words, fault = ("run", "--listen", PORT, "--filter", "own.c", "--", "true"), f"own.c:{line}: a function can end"
    lab.ok(*words, env={"PYTHONPATH": str(last_release)})  # It leaves its compilation in the cache.
    assert fault in lab.fails(*words) and fault in lab.fails("check", "--filter", "own.c")
    service = lab.serve("--filter", "own.c", before=in_service(lab))
    assert fault in service.said() and fault in lab.status()["problems"][0]
    for source_port in (7001, 7002):
        tap("127.0.0.2", udp=True, source_port=source_port, data=b"%d" % source_port)
    assert eventually(service.seen) == [("127.0.0.2", b"7002")] and lab.drops() == {"filter": 1}


def test_filter_without_a_result_type_is_refused(lab):
    lab.write("own.c", "\nvoid filter(struct __sk_buff *skb) {}\n")
    assert "own.c:2: the filter has no result" in lab.fails("run", "--listen", PORT, "--filter", "own.c", "--", "id")
