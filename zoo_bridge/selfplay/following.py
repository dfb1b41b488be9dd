"""Keeps a bank up to date with a live population."""

from collections.abc import Collection

from zoo_bridge.core.node import HostOnly, Node
from zoo_bridge.selfplay.bank import Bank
from zoo_bridge.selfplay.entry import Entry
from zoo_bridge.selfplay.population import Population
from zoo_bridge.selfplay.sides import Role


class PoolView(Node):
    """A population as it was at one moment."""

    data_fields = ("bank",)

    def __init__(self, pool: Population, role: Role) -> None:
        self.pool = pool
        # What was handed to callers who do not show their games, and so may still be in play.
        self._lent = HostOnly({})
        self.bank, self._revision = self._read(role, None, ())

    @property
    def outdated(self) -> bool:
        return self._revision.value != self.pool._revision()

    def refreshed(self, playing: Collection[int] | None, pinned: Collection[int]) -> "PoolView":
        """The pool as it is now, with those of its former members that are `playing` or `pinned`.

        With `playing` unknown, every former member stays.
        """
        if not self.outdated:
            return self
        lent: dict[int, Entry] = self._lent.value
        kept = [*self.bank.entries, *lent.values()]
        if playing is not None:
            kept = [entry for entry in kept if entry.serial in playing or entry.serial in pinned]
        bank, revision = self._read(self.bank.role, self.bank, kept)
        if playing is None:
            lent.update({entry.serial: entry for entry in bank.entries})
        return self.replace(bank=bank, _revision=revision)

    def _read(
        self, role: Role, previous: Bank | None, kept: Collection[Entry]
    ) -> tuple[Bank, HostOnly]:
        drawable = self.pool._drawable()
        mixture = {entry.serial: chance for entry, chance in drawable.items()}
        entries = {entry.serial: entry for entry in (*kept, *drawable)}
        bank = Bank(role, list(entries.values()), mixture, previous)
        return bank, HostOnly(self.pool._revision())
