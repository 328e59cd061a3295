"""From prompts to token ids, and from token ids to text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from transformers import AutoTokenizer

from tercet import run_folder
from tercet.config import Config
from tercet.data.tasks import Prompt, as_messages
from tercet.errors import TercetError, first_line


class Chat:
    """A model's tokenizer and chat template, applied as the config asks."""

    def __init__(self, config: Config, source: str | Path) -> None:
        self._config = config
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(
                source, trust_remote_code=config.model.trust_remote_code
            )
        except (OSError, ValueError, ImportError) as error:
            raise TercetError(f"The tokenizer of {source} cannot be loaded: {first_line(error)}") from None
        # Given a folder with no tokenizer files, transformers makes an empty tokenizer instead of failing.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise TercetError(f"{source} has no tokenizer files. Save the tokenizer beside the model.")

    @classmethod
    def of_run(cls, config: Config) -> "Chat":
        """Load the tokenizer that a run's trainer saved. An explore-only run has no trainer, and uses the model's."""
        saved = config.run_dir / run_folder.TOKENIZER
        return cls(config, saved if saved.is_dir() else config.model.path)

    @property
    def wraps_text(self) -> bool:
        """Whether a text prompt becomes a user message."""
        return bool(self._config.tasks.chat and self.tokenizer.chat_template)

    def shares_tokens_with(self, other: "Chat") -> bool:
        """Whether every token of this tokenizer has the same id in the other."""
        return bool(self.tokenizer.get_vocab().items() <= other.tokenizer.get_vocab().items())

    def encode(self, prompt: Prompt, system: str | None = None) -> list[int]:
        """The ids of a prompt, ready for the model to reply to."""
        if isinstance(prompt, str) and not self.wraps_text:
            return self.encode_raw(f"{system}\n\n{prompt}" if system else prompt)
        return self.encode_rendered(self.render(as_messages(prompt, system)))

    def encode_rendered(self, text: str) -> list[int]:
        """The ids of text from the chat template, which writes its own special tokens, BOS among them."""
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        """The text of some ids. Special tokens are left out unless `special` is set."""
        # As an array, since transformers checks the type of each item of a list, which takes as long as the decoding.
        return str(self.tokenizer.decode(np.array(tokens, np.int32), skip_special_tokens=not special))

    def encode_raw(self, text: str) -> list[int]:
        """The ids of plain text, with the tokenizer's special tokens unless the text starts with BOS already."""
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        return list(self.tokenizer.encode(text, add_special_tokens=not has_bos))

    def render(self, messages: list[dict[str, Any]], **given: Any) -> str:
        """Apply the chat template, with `given` as further options. A last message of the assistant's is left open."""
        if not self.tokenizer.chat_template:
            raise TercetError("The prompt is a list of messages, but the model has no chat template.")
        try:
            prefilled = messages[-1]["role"] == "assistant"
            turn = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
            options = turn | self._config.model.chat_template_kwargs | given | {"tokenize": False}
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except (jinja2.TemplateError, LookupError, TypeError, ValueError) as error:
            raise TercetError(f"The chat template refused the prompt: {first_line(error)}") from None
