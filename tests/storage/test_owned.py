"""Only files that we wrote, and that are unchanged, are replaced or deleted."""

import csv
import json
import os
import shutil

import pytest

from zoo_bridge.core.errors import StorageError
from zoo_bridge.storage.owned import OwnedFiles
from zoo_bridge.storage.tables import csv_bytes


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_only_unchanged_files_are_deleted(tmp_path):
    files = OwnedFiles(tmp_path, "list.json")
    for name in ("a.txt", "sub/b.txt", "other/c.txt"):
        files.write(name, b"ours")
    (tmp_path / "sub/b.txt").write_text("edited")
    (tmp_path / "sub/d.txt").write_text("mine")
    files = OwnedFiles(tmp_path, "list.json")
    assert [path.name for path in files.foreign(["a.txt", "sub/*.txt"])] == ["b.txt", "d.txt"]
    files.delete()
    assert names(tmp_path) == {"sub/b.txt", "sub/d.txt"}
    assert not (tmp_path / "other").exists()


def test_a_changed_file_is_kept_beside_the_new_one(tmp_path):
    files = OwnedFiles(tmp_path, "list.json")
    for notes, kept in [("first", "a.kept.csv"), ("second", "a.kept1.csv")]:
        (tmp_path / "a.csv").write_text(notes)
        with pytest.warns(UserWarning, match=kept):
            files.write("a.csv", b"new")
        assert ((tmp_path / kept).read_text(), (tmp_path / "a.csv").read_text()) == (notes, "new")


def test_nothing_is_written_or_deleted_through_a_link(tmp_path):
    folder, outside = tmp_path / "folder", tmp_path / "outside"
    files = OwnedFiles(folder, "list.json")
    files.write("sub/a.txt", b"ours")
    files.write("b.txt", b"ours")
    os.link(folder / "b.txt", tmp_path / "backup.txt")
    (folder / "sub").rename(outside)
    (folder / "sub").symlink_to(outside)
    with pytest.raises(StorageError, match="is a link"):
        files.write("sub/a.txt", b"new")
    files.write("b.txt", b"new")
    files.delete()
    assert (outside / "a.txt").read_text() == (tmp_path / "backup.txt").read_text() == "ours"


@pytest.mark.parametrize("name", ["../thesis.tex", "/etc/hosts", "C:\\thesis.tex", "a/../../b", ""])
def test_a_list_cannot_name_files_outside_its_folder(name, tmp_path):
    listed = {"format": "zoo_bridge files", "version": 1, "files": {}, "writing": [name]}
    (tmp_path / "list.json").write_text(json.dumps(listed))
    with pytest.raises(StorageError, match="not a path inside"):
        OwnedFiles(tmp_path, "list.json")


def test_what_a_killed_writer_left_is_still_ours(tmp_path):
    with OwnedFiles(tmp_path / "live", "list.json").writing("*.bin"):
        (tmp_path / "live/a.bin").write_text("ours")
        killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    (killed / "notes.txt").write_text("mine")
    OwnedFiles(killed, "list.json").delete()
    assert names(killed) == {"notes.txt"}


def test_a_table_reads_the_same_in_a_spreadsheet():
    data = csv_bytes(["größe", " =A1"], [['a,"b"\n', -1.5], ["@x", float("nan")]])
    assert data.startswith(b"\xef\xbb\xbf")
    rows = list(csv.reader(data.decode("utf-8-sig").splitlines()))
    assert rows == [["größe", "' =A1"], ['a,"b"\\n', "-1.5"], ["'@x", ""]]
    for name in ("1e-3", "007", "3/4", "mar-1", "TRUE", "#N/A"):
        assert csv_bytes([name, "2s3z"], []).decode() == f"'{name},2s3z\r\n"
