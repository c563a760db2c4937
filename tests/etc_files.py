"""An /etc that a test may change."""

from pathlib import Path

import pytest
from lab import sh


@pytest.fixture
def etc(lab):
    """It starts with no units and no sets of the machine's. Returns a function that writes a file there."""
    for name in ("upper", "work"):
        (lab.folder / name).mkdir()
    sh(f"mount -t overlay -o lowerdir=/etc,upperdir={lab.folder}/upper,workdir={lab.folder}/work overlay /etc")
    lab.callback(sh, "umount --lazy /etc")
    sh("rm -rf /etc/alfwrapper /etc/systemd/system")

    def write(name, text):
        path = Path("/etc", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write
