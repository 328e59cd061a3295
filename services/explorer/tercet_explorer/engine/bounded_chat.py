"""A tokenizer that gives up early on a text that cannot fit in the model's context."""

from tercet.chat.renderer import Chat
from tercet_explorer.engine.base import LengthLimitError

_SLICE_CHARS = 1 << 14
# Prose has about four characters a token. A text with no more than this many for each place in the context is
# tokenized whole, at a cost that the context bounds.
_CHARS_A_TOKEN = 6


class BoundedChat(Chat):
    """Raises LengthLimitError for a text that is far too long.

    Tokenizing takes about a second and 150 MB for each megabyte, and every other prompt waits for it.
    """

    context = 0  # in tokens; 0 until it is known

    def encode_rendered(self, text: str) -> list[int]:
        self._check_length(text)
        return super().encode_rendered(text)

    def encode_raw(self, text: str) -> list[int]:
        self._check_length(text)
        return super().encode_raw(text)

    def _check_length(self, text: str) -> None:
        """Count a long text's tokens a slice at a time, and stop once they are more than the context."""
        if not self.context or len(text) <= max(_SLICE_CHARS, _CHARS_A_TOKEN * self.context):
            return
        tokens = 0
        added_by_a_cut = 2 * self.longest_token  # at worst, the tokens on both of its sides fall apart
        for start in range(0, len(text), _SLICE_CHARS):
            tokens += len(super().encode_rendered(text[start : start + _SLICE_CHARS])) - added_by_a_cut
            if tokens > self.context or len(text) > self.context * self.longest_token:
                raise LengthLimitError(
                    f"the text has {len(text):,} characters; the model's context is {self.context:,} tokens"
                )
