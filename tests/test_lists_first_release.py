"""Every list file that the first release read correctly still gives the same set."""

import json
import random
import subprocess
import sys

import list_samples
from test_lists import SAME_SET, WHOLE_NETWORK

from alfwrapper.addresses.lists import read_list

READ_ALL = """
import json, sys
from alfwrapper.errors import Error
from alfwrapper.policy.lists import read_list

def read(path):
    try:
        return [sorted(set(codes)) for codes in read_list(path).codes.values()]
    except Error:
        return None

print(json.dumps([read(path) for path in sys.argv[1:]]))
"""


def read_with_both(tree, folder, contents):
    """For each file that the first release loads: its number, and the set that each release reads."""
    paths = [folder / str(number) for number in range(len(contents))]
    for path, content in zip(paths, contents):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    results = json.loads(subprocess.check_output([sys.executable, "-ESc", READ_ALL, *paths], cwd=tree))
    return [
        (number, old, [sorted(set(codes)) for codes in read_list(str(path)).codes.values()])
        for number, (path, old) in enumerate(zip(paths, results))
        if old
    ]


def test_the_documented_forms_give_the_same_set(first_release, tmp_path):
    contents = SAME_SET + WHOLE_NETWORK
    results = read_with_both(first_release, tmp_path, contents)
    assert len(results) == len(contents)
    for number, old, new in results:
        assert new == old, contents[number]


def test_generated_files_give_the_same_set(first_release, tmp_path):
    files, meant = zip(*(list_samples.sound_file(random.Random(seed)) for seed in range(300)))
    results = read_with_both(first_release, tmp_path, files)
    assert len(results) > 280
    for seed, old, new in results:
        codes = [{int(n[0]) << 8 | n.prefixlen for n in meant[seed] if n.version == version} for version in (4, 6)]
        assert new == old == list(map(sorted, codes)), seed
