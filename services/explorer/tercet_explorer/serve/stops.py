"""Find the token at which `rollout.stop` ends a reply."""

from collections.abc import Sequence

from tercet.chat.renderer import Chat

# Decoding costs about as much for these as for one, and a reply that has run on is cut back.
_TOKENS_AT_A_TIME = 16


class StopFinder:
    """Watches one reply for the run's stop texts. Unlike a client's stop string, such a text stays in the reply."""

    def __init__(self, chat: Chat, stops: Sequence[str]) -> None:
        self._chat, self._stops = chat, stops
        # A token has a byte at least. One more is for a first space, which decoding may drop.
        self._reach = max((len(stop.encode()) for stop in stops), default=0) + 1
        self.cleared = 0  # how many tokens are known to be part of the reply
        self.has_stopped = False

    def look(self, tokens: Sequence[int], length: int, *, is_urgent: bool) -> None:
        """Look through the first `length` tokens. Unless it `is_urgent`, that may wait until there are more."""
        if not self._stops:
            self.cleared = length
        elif not self.has_stopped and (is_urgent or length - self.cleared >= _TOKENS_AT_A_TIME):
            while self.cleared < length and not self.has_stopped:
                self._clear(tokens, min(length, self.cleared + _TOKENS_AT_A_TIME))

    def _clear(self, tokens: Sequence[int], length: int) -> None:
        start = max(0, self.cleared - self._reach)
        if self._has_stop(tokens[start:length]):
            length = next(end for end in range(self.cleared + 1, length + 1) if self._has_stop(tokens[start:end]))
            self.has_stopped = True
        self.cleared = length

    def _has_stop(self, tokens: Sequence[int]) -> bool:
        text = self._chat.decode(tokens, special=True)
        return any(stop in text for stop in self._stops)
