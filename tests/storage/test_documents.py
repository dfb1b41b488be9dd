"""What every stored document accepts and refuses."""

import json

import numpy as np
import pydantic
import pytest

from zoo_bridge.core.errors import InvalidArgumentError, StorageError
from zoo_bridge.storage.documents import Format, json_copy
from zoo_bridge.storage.records import Record


class Player(Record):
    name: str
    rating: float = 0.0
    games: int | None = pydantic.Field(None, ge=1)


class Club(Record):
    players: list[Player] = pydantic.Field(max_length=2)
    open: bool = True
    notes: dict = pydantic.Field(default_factory=dict)

    @pydantic.model_validator(mode="after")
    def _has_members(self):
        if not self.players:
            raise ValueError("a club needs a player")
        return self


CLUB = Format("club", 3, Club, {1: lambda old: {"players": [{"name": old["founder"]}]}})


def decoded(**fields):
    document = {"format": "club", "version": 3, "players": [{"name": "a"}], **fields}
    return CLUB.decode(json.dumps(document).encode(), "club.json")


def test_a_file_gives_back_what_was_written(tmp_path):
    player, path = {"name": "é\ud800", "rating": 0.1}, tmp_path / "club.json"
    CLUB.write(path, {"players": [player], "notes": {"seeds": np.arange(2)}})
    assert CLUB.read(path) == Club(players=[Player(**player)], notes={"seeds": [0, 1]})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_any_unicode_encoding(encoding):
    text = CLUB.encode({"players": [{"name": "é"}]}).decode()
    assert CLUB.decode(text.encode(encoding), "club.json") == Club(players=[Player(name="é")])


def test_numbers_take_their_fields_types_and_free_data_keeps_its_own():
    players = [{"name": "a", "rating": 1, "games": 2.0}]
    club = decoded(version=3.0, players=players, open=None, notes={"x": 1.0, "y": None})
    assert repr(club) == (
        "Club(players=[Player(name='a', rating=1.0, games=2)], open=True, "
        "notes={'x': 1.0, 'y': None})"
    )


def test_older_versions_are_migrated():
    assert decoded(version=1, founder="b").players == [Player(name="b")]
    assert decoded(version=2) == decoded()


def test_a_document_inside_another_has_only_a_version():
    inner = Format("player", 1, Player, named=False)
    assert inner.document({"name": "a"}) == {"version": 1, "name": "a"}
    assert inner.parse({"version": 1, "name": "a"}, "inner") == Player(name="a")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": "team"}, " is not a club: its format is 'team'"),
        ({"version": 4, "players": 7}, " has format version 4.*Upgrade"),
        ({"version": 0}, " has format version 0, and the first is 1"),
        ({"version": True}, ": 'version' must be a whole number, not True"),
        ({"version": 1.5}, ": 'version' must be a whole number, not 1.5"),
        ({"version": None}, " lacks the field 'version'"),
        ({"version": 1}, " is not a valid club of version 1.*founder"),
        ({"players": None}, " lacks the field 'players'"),
        ({"opne": None}, " has the unknown field 'opne'"),
        ({"open": 1}, ": 'open' must be true or false, not 1"),
        ({"players": []}, ": a club needs a player"),
        ({"players": [{}] * 3}, ": 'players' has 3 entries, and the limit is 2"),
        ({"players": ["a"]}, r", players\[0\] must be an object, not 'a'"),
        (
            {"players": [{"nmae": "a"}]},
            r", players\[0\] has the unknown field 'nmae'. Did you mean 'name'",
        ),
        ({"players": [{"name": "a", "rating": "1"}]}, ".*'rating' must be a number, not '1'"),
        ({"players": [{"name": "a", "rating": 10**400}]}, ".*'rating' must be a number"),
        ({"players": [{"name": "a", "games": 1.5}]}, ".*'games' must be a whole number"),
        ({"players": [{"name": "a", "games": 0}]}, ".*'games' must be greater than or equal to 1"),
        ({"notes": {"x": float("nan")}}, " is not valid JSON: NaN"),
    ],
)
def test_a_mistake_is_named_with_its_place(fields, message):
    with pytest.raises(StorageError, match=f"^club.json{message}"):
        decoded(**fields)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is not valid JSON"),
        (b"[]", "must be an object"),
        (b'{"a": 1e999}', "1e999 is not a finite number"),
        (b'{"a": 1, "a": 1}', "'a' appears twice"),
        ('{"a": "é"}'.encode("cp1252"), "Save it as UTF-8"),
        (b"[" * 10**6, "nested"),
    ],
    ids=["empty", "a list", "overflow", "repeated", "a code page", "deep"],
)
def test_bytes_that_are_no_document(data, message):
    with pytest.raises(StorageError, match=f"^club.json .*{message}"):
        CLUB.decode(data, "club.json")


def test_a_copy_is_what_a_file_would_give_back():
    assert json_copy({1: (np.float32(0.5),)}, "A tag") == {"1": [0.5]}
    with pytest.raises(InvalidArgumentError, match="A tag holds only finite JSON"):
        json_copy({"x": object()}, "A tag")
