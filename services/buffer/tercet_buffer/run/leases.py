"""When things that must be renewed run out."""

from collections.abc import Callable, Iterable


class Leases:
    """Names, each of which expires unless it is renewed within its term.

    They are kept in memory, so that renewing writes nothing. After a restart, every holder gets a fresh term.
    """

    def __init__(self, term_s: float, clock: Callable[[], float]) -> None:
        self._term_s, self._clock = term_s, clock
        self._expiry: dict[str, float] = {}

    def grant(self, names: Iterable[str]) -> None:
        self._expiry |= dict.fromkeys(names, self._clock() + self._term_s)

    def renew(self, names: Iterable[str]) -> list[str]:
        """Give a fresh term to those that are still held, and return them."""
        held = [name for name in names if name in self._expiry]
        self.grant(held)
        return held

    def end(self, name: str | None) -> None:
        self._expiry.pop(name or "", None)

    def keep_only(self, names: Iterable[str]) -> None:
        self._expiry = {name: self._expiry[name] for name in names if name in self._expiry}

    def expired(self) -> list[str]:
        now = self._clock()
        return [name for name, expiry in self._expiry.items() if expiry < now]

    def live(self) -> list[str]:
        """Forget those that have expired, and return the rest."""
        for name in self.expired():
            self.end(name)
        return list(self._expiry)
