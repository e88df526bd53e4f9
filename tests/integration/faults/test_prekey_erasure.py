"""A prekey past its grace period is in no file of either home, and in no backup."""

import os
import zipfile

import msgspec

from tests.support.machines import DAY, advance_time
from tests.support.nodes import TIMEOUT_SECONDS, wait_until


def read_prekey_seeds(node):
    stored_keys = msgspec.msgpack.decode((node.home / "prekeys").read_bytes())
    return [seed for _id, _version, seed, *_times in stored_keys]


def find_files_containing(node, secret):
    paths = (path for path in node.home.rglob("*") if path.is_file())
    return [path.name for path in paths if secret in path.read_bytes()]


def test_a_prekey_is_erased_from_the_disk_after_its_grace_period(clocks, pair, tmp_path):
    laptop, lab = pair
    assert laptop.call("send", to="lab")["ok"]
    (seed,) = read_prekey_seeds(lab)
    lab.run("backup", backup_path := tmp_path / "lab.zip")
    with zipfile.ZipFile(backup_path) as archive:
        assert not [name for name in archive.namelist() if seed in archive.read(name)]

    def advance_both(days):
        for node in pair:
            advance_time(node, days * DAY)
        assert laptop.call("send", to="lab", timeout=TIMEOUT_SECONDS)["ok"]

    advance_both(1.1)
    wait_until(lambda: len(read_prekey_seeds(lab)) == 2)
    advance_both(8)
    wait_until(lambda: len(read_prekey_seeds(lab)) == 3)
    assert lab.call("send", to="laptop", timeout=TIMEOUT_SECONDS)["ok"]
    assert find_files_containing(lab, seed) == ["prekeys"]

    # A second link to the inode shows that its content is overwritten, and not merely unlinked.
    os.link(lab.home / "prekeys", replaced_path := tmp_path / "replaced")
    advance_both(8.2)
    wait_until(lambda: set(replaced_path.read_bytes()) == {0})
    assert lab.call("send", to="laptop", timeout=TIMEOUT_SECONDS)["ok"]
    assert find_files_containing(lab, seed) == find_files_containing(laptop, seed) == []
