"""The benchmarks run, and refuse a contender that does not filter. No timing is asserted."""

from functools import partial

import pytest

from alfwrapper.kernel import bpf, privileges
from benchmarks import contenders, judging, page, programs, services
from benchmarks.bench import Bench, Invalid
from benchmarks.hosts import Host, LinkedHost
from benchmarks.lists import LOCAL_SUBNETS, NEIGHBOUR_PREFIXES, Listing
from benchmarks.progress import Progress
from benchmarks.results import Samples, Section, Table, Target
from benchmarks.sections import verdict


@pytest.fixture
def bench(public_copy):
    with Bench(public_copy, Progress(1), quick=True) as made:
        yield made


def drops_everything(listing, tcp):
    return contenders.open_socket(tcp, programs.constant(0))


@pytest.mark.parametrize(
    ("kind", "shape", "tcp"), [(Host, LOCAL_SUBNETS, True), (LinkedHost, NEIGHBOUR_PREFIXES, False)]
)
def test_only_a_contender_that_filters_passes_the_check(bench, monkeypatch, kind, shape, tcp):
    listing = Listing.scattered(shape, 23, tcp, bench.lab.folder)

    def check(contender):
        host = kind(bench, "it", partial(contender, listing, tcp))
        if contender is drops_everything:
            monkeypatch.setattr(host, "reaches", partial(host.reaches, wait=0.05))
        host.check(listing)

    check(contenders.alfwrapper)
    with pytest.raises(Invalid, match="which is denied"):
        check(contenders.unfiltered)
    with pytest.raises(Invalid, match="which is allowed"):
        check(drops_everything)


@pytest.mark.parametrize(("kind", "key"), [(services.ServerHost, "Allow"), (services.ClientHost, "ConnectAllow")])
def test_only_the_service_is_in_the_filtered_cgroup(bench, kind, key):
    listing = Listing.scattered(LOCAL_SUBNETS, 23, True, bench.lab.folder)
    kind(bench, "it", partial(services.alfwrapper, [(key, " ".join(listing.words))])).check(listing)
    kind(bench, "it", partial(services.trie, listing)).check(listing)
    with pytest.raises(Invalid, match="which is denied"):
        kind(bench, "it", partial(services.empty_programs, [bpf.INGRESS, bpf.CONNECT6])).check(listing)


def test_hardened_filters_are_loaded_with_the_brokers_capabilities():
    before = privileges.capabilities()
    with programs.as_the_broker():
        assert privileges.capabilities()[0] == privileges.BPF | privileges.NET_ADMIN
    assert privileges.capabilities() == before


@pytest.mark.parametrize(("rounds", "interval"), [(5, None), (6, (1, 6)), (10, (2, 9)), (100, (40, 61))])
def test_confidence_interval_has_the_ranks_of_the_sign_test(rounds, interval):
    assert Samples(range(rounds, 0, -1)).interval == interval


def test_noise_is_not_reported_as_a_result():
    base, noisy = Samples([100] * 10), Samples([96, 96, 96, 96, 96, 96, 99, 101, 102, 103])
    assert str(noisy - base) == "≈ 0 [-4.00, 2.00]"
    assert str(noisy / base) == "≈ 1 [0.960, 1.020]"
    assert str(noisy * 2 - base) == "92.0 [92.0, 104]"
    results = [Target("cost", noisy - base, "under", bound).result for bound in (-5, 0, 5)]
    assert results == ["missed", "too close to tell", "met"]


def test_a_wrong_verdict_is_never_timed(bench):
    listing = Listing.scattered(LOCAL_SUBNETS, 23, True, bench.lab.folder)
    given = judging.half_listed(bench, listing)
    one_short = Listing(listing.prefixes[1:], listing.within, True, bench.lab.folder)
    judging.case("it", programs.trie(listing), given, 0)
    with pytest.raises(Invalid, match="wrong verdict"):
        judging.case("it", programs.trie(one_short), given, 0)


def test_a_section_gives_its_figures(bench):
    section = verdict.run(bench)
    assert all(table.rows for table in section.tables) and section.targets


def test_a_section_replaces_only_itself_and_each_figure_is_written_once(tmp_path):
    def section(title, value):
        main, other, aim = (Samples([value + offset - 1, value + offset + 1]) for offset in range(3))
        tables = [Table("An echo server", ["ns"], [[main]]), Table("Time", ["ns"], [[other]])]
        return Section(title, tables, [Target(title, each, "under", 10) for each in (main, aim)])

    paths = [tmp_path / page.PAGE, tmp_path / page.FIGURES]
    for path in paths:
        path.parent.mkdir()
        path.write_text(f"Before\n\n{page.BEGIN}\n{page.END}\n\nAfter\n")
    for name, title, value in (("udp", "Old", 20), ("lookup", "Kept", 4), ("launch", "Slow", 30), ("udp", "New", 50)):
        page.update(tmp_path, name, section(title, value))
    shown, rest = texts = [path.read_text() for path in paths]
    for text in texts:
        assert text.startswith("Before\n") and text.endswith("\nAfter\n") and "Old" not in text
    for figure in ("50.0 (49.0 to 51.0)", "52.0 (51.0 to 53.0)", "32.0 (31.0 to 33.0)"):
        assert (shown.count(figure), rest.count(figure)) == (1, 0)
    for figure in ("51.0 (50.0 to 52.0)", "4.00 (3.00 to 5.00)", "6.00 (5.00 to 7.00)"):
        assert (shown.count(figure), rest.count(figure)) == (0, 1)
    assert "| udp | New | under 10 | see its table | missed |" in shown and "Kept" not in shown
    assert rest.index("### Kept") < rest.index("### New") < rest.index("### Slow")
