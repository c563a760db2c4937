"""Set files and key files as people write them, and with text missing."""

import pytest

from alfwrapper.addresses.sets import read_set
from alfwrapper.addresses.sets.definition import parse_definition, widening
from alfwrapper.errors import Error
from alfwrapper.knock import keys

CLEAN = """[Set]
Address=192.0.2.0/24 2001:db8::/32
Host=home.example
URL=https://example.org/list#part
Select=rows[?tag=='a #b'].ip
Header=Accept: text/plain; q=1
Refresh=6h
"""
SELECTED = {
    "Match=^exit (\\S+)": "exit 10.0.0.1\nguard 10.0.0.2\nexitless 10.0.0.3\n",
    "Select=a[?on].ip": '{"a": [{"ip": "10.0.0.1", "on": true}, {"ip": "10.0.0.2"}]}',
}


def parsed(text, path="/sets/one.set"):
    return parse_definition("one", path, text)


def test_case_spaces_and_comments_change_nothing():
    typed = """ [ set ]  # ours
ADDRESS = 192.0.2.0/24 2001:db8::/32 ; the office's
host=HOME.example\t# at home
Url = "https://example.org/list#part" # theirs
select=rows[?tag=='a #b'].ip # only these
HEADER="Accept: text/plain; q=1" # as text
refresh=6h # often
"""
    found = parsed(typed)
    assert (found.sources, found.doubts, found.warnings) == (parsed(CLEAN).sources, (), ())
    feed = found.sources[-1]
    assert (feed.value, feed.select) == ("https://example.org/list#part", "rows[?tag=='a #b'].ip")
    assert feed.headers == (("Accept", "text/plain; q=1"),)


def test_hash_in_a_pattern_is_part_of_it():
    found = parsed("[Set]\nFile=a\nMatch=^(\\S+) # office\n")
    assert found.sources[0].match == "^(\\S+) # office" and "write [#]" in found.warnings[0]


@pytest.mark.parametrize("line", ["Select=", "Match= ", "Select= # later", "#Select=a", "; match = a", "Address="])
def test_emptied_line_and_commented_selection_are_in_doubt(line):
    (doubt,) = parsed(f"[Set]\nFile=a\n{line}\n").doubts
    assert doubt.startswith("/sets/one.set:3: ")


def damaged(text):
    lines = text.splitlines(keepends=True)
    yield from (text[:end] for end in range(len(text)))
    for at, line in enumerate(lines):
        for replacement in ("", f"#{line}", *(f"{line[:end]}\n" for end in range(len(line)))):
            yield "".join([*lines[:at], replacement, *lines[at + 1 :]])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("selection", SELECTED)
def test_no_lost_text_widens_a_set_unnoticed(tmp_path, selection):
    (tmp_path / "list").write_text(SELECTED[selection])
    text, path = f"[Set]\nAddress=128.0.0.0/16 192.0.2.10 2000::/32\nFile=list\n{selection}\n", f"{tmp_path}/one.set"
    before, wider = parsed(text, path), 0
    had = read_set("one", definition=before).codes
    for after in damaged(text):
        try:
            has = read_set("one", definition=parsed(after, path))
        except Error:
            continue
        if any(set(has.codes[version]) - set(had[version]) for version in had):
            wider += 1
            assert widening(before, has.definition), after
    assert wider > 5


def test_ordinary_edits_are_no_widening():
    for old, new in [(" 2001:db8::/32", ""), ("/24", "/23"), ("a #b", "c"), ("q=1", "q=2"), ("Host=", "#Host=")]:
        assert not widening(parsed(CLEAN), parsed(CLEAN.replace(old, new)))
    for old, new in [("home.example", "home.ex"), ("list#part", "list"), ("Header=", "#Header=")]:
        assert widening(parsed(CLEAN), parsed(CLEAN.replace(old, new)))


@pytest.mark.parametrize(
    "form", ["{} # my laptop\n", "; mine\r\n  {}\t;spare", "\ufeff{}#mine", "# note\n" * 999 + "{}"], ids=range(4)
)
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_key_file_may_have_comments_and_any_case(tmp_path, form, case):
    path = tmp_path / "laptop.key"
    key = keys.generate(str(path))
    path.write_text(form.format(case(path.read_text().strip())))
    assert keys.read(str(path)) == key
