"""What a save writes, keeps, merges and refuses."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from tests.pools.pools import entry, example, files_in, numbers, pool_of, weight_file
from zoo_bridge.core.errors import InvalidArgumentError, StorageError, UnknownIdError
from zoo_bridge.pools.folder import read_manifest, read_policy, read_pool, write_pool
from zoo_bridge.selfplay import Population

A, B, C = entry("a", 1), entry("b", 2), entry("c", 3)


def test_every_field_comes_back(tmp_path):
    fields = {
        "game": "zoo/kuhn_poker",
        "side": "player_1",
        "max_size": 7,
        "meta_data": {"tag": ["é", None]},
    }
    table = {"payoffs": np.eye(2)}
    saved = pool_of(entry("a", 1, True), B, probabilities=[0.1, 0.9], attachments=table, **fields)
    write_pool(tmp_path / "x" / "y", saved)
    pool = read_pool(str(tmp_path / "x" / "y"), example).manifest
    assert pool.mixture.prob_list == (0.1, 0.9)
    assert {name: getattr(pool, name) for name in fields} == fields
    assert pool.attachments == {"payoffs": [[1, 0], [0, 1]]}
    assert [(one.pinned, one.uid) for one in pool.policies] == [(True, "a-1"), (False, "b-2")]


def test_ids_are_never_paths(tmp_path):
    ids = ["../up", "a/b", "CON", "con", "x" * 999, "\0", "\ud800", "對手", "manifest.json"]
    write_pool(tmp_path / "pool", pool_of(*(entry(id, n) for n, id in enumerate(ids))))
    assert numbers(tmp_path / "pool") == [(id, n) for n, id in enumerate(ids)]
    assert {path.parent.name for path in files_in(tmp_path)} == {"pool", "weights"}


def test_only_what_is_new_is_written_and_only_our_files_are_deleted(tmp_path):
    write_pool(tmp_path, pool_of(A, B))
    kept, evicted = weight_file(tmp_path, "a"), weight_file(tmp_path, "b")
    notes = tmp_path / "weights" / "mine.safetensors"
    notes.write_text("not ours")
    before = kept.stat()
    write_pool(tmp_path, pool_of(A, C, entry("twin", 1), removed=[B.uid]))
    assert (kept.stat().st_ino, kept.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert not evicted.exists()
    assert set((tmp_path / "weights").iterdir()) == {kept, weight_file(tmp_path, "c"), notes}


def test_what_another_process_added_is_kept(tmp_path):
    write_pool(tmp_path, pool_of(A, B, attachments={"theirs": 1, "both": 1}))
    write_pool(tmp_path, pool_of(A, C, probabilities=[0.25, 0.75], attachments={"both": 2}))
    pool = read_manifest(tmp_path)
    assert numbers(tmp_path) == [("a", 1), ("b", 2), ("c", 3)]
    assert pool.mixture.prob_list == (0.25, 0, 0.75)
    assert pool.attachments == {"theirs": 1, "both": 2}


def test_a_stale_process_does_not_undo_an_eviction_or_new_weights(tmp_path):
    write_pool(tmp_path, pool_of(A, B))
    write_pool(tmp_path, pool_of(entry("b", 9), removed=[A.uid, B.uid]))
    write_pool(tmp_path, pool_of(A, B, C, probabilities=[0.5, 0.25, 0.25]))
    assert numbers(tmp_path) == [("b", 9), ("c", 3)]
    assert read_manifest(tmp_path).mixture.prob_list == (0.5, 0.5)
    assert len(files_in(tmp_path)) == 3


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (pool_of(B, action_space=Discrete(9)), r"Discrete\(4\), not Discrete\(9\)"),
        (pool_of(B, game="pgx/chess"), "different pool"),
        (pool_of(entry("a", 5)), "other weights under the id 'a'"),
    ],
)
def test_a_different_pool_is_overwritten_only_on_request(tmp_path, other, message):
    write_pool(tmp_path, pool_of(A, game="pgx/go_9x9"))
    before = files_in(tmp_path)
    with pytest.raises(StorageError, match=message):
        write_pool(tmp_path, other)
    assert files_in(tmp_path) == before
    write_pool(tmp_path, other, overwrite=True)
    assert [one.uid for one in read_manifest(tmp_path).policies] == [other.manifest.policies[0].uid]


def test_a_manifest_that_cannot_be_read_is_not_saved_over(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    for overwrite in (False, True):
        with pytest.raises(StorageError, match="Nothing was saved"):
            write_pool(tmp_path, pool_of(A), overwrite)
    with pytest.raises(StorageError, match="Cannot save"):
        write_pool(tmp_path / "manifest.json", pool_of(A))
    assert list(files_in(tmp_path).values()) == [b'{"name": "my web app"}']


@pytest.mark.parametrize("value", [object(), float("nan")])
def test_what_is_not_json_changes_nothing(tmp_path, value):
    write_pool(tmp_path, pool_of(A))
    before = files_in(tmp_path)
    with pytest.raises(InvalidArgumentError, match="JSON"):
        write_pool(tmp_path, pool_of(A, B, meta_data={"x": value}))
    assert files_in(tmp_path) == before


def test_damaged_weights_are_named_and_the_rest_loads(tmp_path):
    whole = pool_of(A, B, C, probabilities=[0.5, 0.25, 0.25])
    write_pool(tmp_path, whole)
    flipped, missing = weight_file(tmp_path, "a"), weight_file(tmp_path, "b")
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\1")
    missing.unlink()
    named = f"(?s)'a'.*{flipped.stem}.*damaged.*'b'.*{missing.stem}.*missing"
    with pytest.raises(StorageError, match=f"{named}.*skip_damaged"):
        read_pool(tmp_path, example)
    rest = Population.load(tmp_path, policies=example, skip_damaged=True)
    assert rest.lost == ("a", "b")
    assert (rest.ids, rest.spec.meta_data["prob_list"]) == (("c",), [1.0])
    assert read_policy(tmp_path, "c", example).weights[0] == 3
    changed = flipped.read_bytes()
    write_pool(tmp_path, whole)  # a process that still has the weights mends the folder
    assert changed in files_in(tmp_path).values()
    assert numbers(tmp_path) == [("a", 1), ("b", 2), ("c", 3)]


def test_saving_without_a_damaged_policy_leaves_a_folder_that_loads(tmp_path):
    write_pool(tmp_path, pool_of(A, B))
    damaged = weight_file(tmp_path, "a")
    damaged.write_bytes(b"perhaps to be rescued")
    rest = Population.load(tmp_path, policies=example, skip_damaged=True)
    rest.save(tmp_path)
    rest.save(tmp_path)
    assert (numbers(tmp_path), damaged.read_bytes()) == ([("b", 2)], b"perhaps to be rescued")
    assert Population.load(tmp_path, policies=example).lost == ("a",)
    write_pool(tmp_path, pool_of(A, B))  # from a process that still has the weights
    rest.save(tmp_path)
    assert Population.load(tmp_path, policies=example).lost == ()
    assert numbers(tmp_path) == [("a", 1), ("b", 2)]


@pytest.mark.parametrize("manifest", ["lost", "older"])
def test_weights_that_no_manifest_lists_are_never_deleted(tmp_path, manifest):
    path = tmp_path / "manifest.json"
    write_pool(tmp_path, pool_of())
    older = path.read_bytes()
    write_pool(tmp_path, pool_of(A, B))
    newer = path.read_bytes()
    path.unlink() if manifest == "lost" else path.write_bytes(older)
    write_pool(tmp_path, pool_of(C))
    write_pool(tmp_path, pool_of(removed=[C.uid]))
    path.write_bytes(newer)
    assert (numbers(tmp_path), len(files_in(tmp_path))) == ([("a", 1), ("b", 2)], 3)
    path.unlink()
    write_pool(tmp_path, pool_of(C), overwrite=True)
    path.write_bytes(newer)
    assert numbers(tmp_path) == [("a", 1), ("b", 2)]


@pytest.mark.parametrize(
    "discard",
    [
        lambda folder: write_pool(folder, pool_of(removed=[A.uid, B.uid, C.uid])),
        lambda folder: write_pool(folder, pool_of(), overwrite=True),
    ],
)
def test_only_listed_and_unchanged_files_are_deleted(tmp_path, discard):
    write_pool(folder := tmp_path / "pool", pool_of(A, B, C))
    ours, changed, linked = (weight_file(folder, name) for name in "abc")
    changed.write_text("tuned by hand")
    linked.symlink_to(linked.rename(tmp_path / "elsewhere"))
    for name in (".journal", "notes.txt", f"weights/{'0' * 64}.safetensors"):
        (folder / name).write_text("mine")
    expected = files_in(tmp_path)
    discard(folder)
    found = files_in(tmp_path)
    del expected[ours], expected[folder / "manifest.json"]
    found.pop(folder / "manifest.json", None)
    assert found == expected


def test_a_pool_is_not_saved_into_a_run(tmp_path):
    (tmp_path / "run.json").touch()
    with pytest.raises(StorageError, match="one kind of thing"):
        write_pool(tmp_path, pool_of(A), overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


@pytest.mark.parametrize("name", ["manifest.json", "weights", ".zoo_bridge_journal"])
def test_nothing_is_written_through_a_link(tmp_path, name):
    write_pool(folder := tmp_path / "pool", pool_of(A))
    (folder / ".zoo_bridge_journal").touch()
    (folder / name).symlink_to((folder / name).rename(tmp_path / "shared"))
    before = files_in(tmp_path)
    for overwrite in (False, True):
        with pytest.raises(StorageError, match="is a link"):
            write_pool(folder, pool_of(B, removed=[A.uid]), overwrite)
    assert (files_in(tmp_path), numbers(folder)) == (before, [("a", 1)])


def test_overwrite_replaces_a_manifest_that_was_cut_short(tmp_path):
    write_pool(tmp_path, pool_of(A))
    (tmp_path / "manifest.json").write_bytes((tmp_path / "manifest.json").read_bytes()[:99])
    write_pool(tmp_path, pool_of(B), overwrite=True)
    assert numbers(tmp_path) == [("b", 2)]


def test_what_is_not_there(tmp_path):
    with pytest.raises(StorageError, match="not the folder of a saved pool"):
        read_pool(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()
    write_pool(tmp_path, pool_of(entry("latest", 1)))
    with pytest.raises(UnknownIdError, match="Did you mean 'latest'"):
        read_policy(tmp_path, "lastest", example)
