"""The text of a run's tokens."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tercet.config import Config
from tercet.errors import TercetError

log = logging.getLogger(__name__)

_MAX_TOKENS_A_CHARACTER = 4


class TokenText:
    """Decodes with the run's tokenizer, which is loaded at first use. Without one, it shows the ids."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def pieces(self, tokens: list[int]) -> Iterator[str]:
        """Each token's text. A character that takes several goes to the last of them."""
        # A token is decoded after the piece before it, since its text can depend on that.
        context_start = piece_start = 0
        for end in range(1, len(tokens) + 1):
            text = self.whole(tokens[context_start:end])
            may_go_on = end - piece_start < _MAX_TOKENS_A_CHARACTER and end < len(tokens)
            if text.endswith("\ufffd") and may_go_on:
                yield ""
                continue
            context = self.whole(tokens[context_start:piece_start])
            yield text[len(context) :]
            context_start, piece_start = piece_start, end

    def whole(self, tokens: list[int]) -> str:
        if not self._tokenizer:
            return "".join(f"<{token}>" for token in tokens)
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    @cached_property
    def _tokenizer(self) -> Any:
        from tercet.chat.renderer import Chat

        try:
            return Chat.of_run(self._config).tokenizer
        except TercetError as error:
            log.warning("Tokens are shown as ids. %s", error)
            return None
