"""The policy network: a small Llama with a vocabulary of its own."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from pagepush.clients import Client, clients
from pagepush.language import END, SLOTS, VOCABULARY, Phrasebook
from pagepush.policies import Policy, at_random

SHAPE: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
GRAMMAR_STEPS = 400
_IDS = {word: number for number, word in enumerate(VOCABULARY)}

transformers.logging.disable_progress_bar()


def create(folder: Path, books: Sequence[Phrasebook], seed: int) -> None:
    """An ordinary Hugging Face model folder, which is all that Tercet needs."""
    core = Tokenizer(models.WordLevel(_IDS, unk_token=END))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END).save_pretrained(folder)
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=len(_IDS), max_position_embeddings=9 * SLOTS, bos_token_id=None, eos_token_id=_IDS[END], **SHAPE
    )
    network = transformers.LlamaForCausalLM(config)
    _teach_grammar(network, books, random.Random(seed))
    network.save_pretrained(folder)


def _teach_grammar(network: Any, books: Sequence[Phrasebook], numbers: random.Random) -> None:
    """Imitate random policies, so that exploration starts among legal replies. Nothing here says which are good."""
    optimizer, conditions = torch.optim.AdamW(network.parameters(), lr=3e-3), clients(held_out=False)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, GRAMMAR_STEPS)
    for _ in range(GRAMMAR_STEPS):
        for book in numbers.sample(books, min(4, len(books))):
            prompt = _encode(book.prompt(numbers.choice(conditions)))
            replies = torch.tensor([_encode(f"{book.reply(at_random(book.page, numbers))} {END}") for _ in range(2)])
            tokens = torch.cat([torch.tensor(prompt).expand(len(replies), -1), replies[:, :-1]], dim=1)
            logits = network(tokens, logits_to_keep=replies.shape[1], use_cache=False).logits
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), replies.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        decay.step()


class Advisor:
    """A saved model, which answers for any page and client."""

    def __init__(self, folder: Path) -> None:
        torch.set_num_threads(1)  # too small to gain from more
        self._network: Any = transformers.LlamaForCausalLM.from_pretrained(folder)

    @torch.inference_mode()
    def policy(self, book: Phrasebook, client: Client) -> Policy:
        """The likeliest legal word for each resource in turn."""
        unread, cache, reply = _encode(book.prompt(client)), None, []
        for choices in book.choices:
            output = self._network(torch.tensor([unread]), cache=cache, logits_to_keep=1)
            words = list(choices)
            reply.append(words[output.logits[0, -1, [_IDS[word] for word in words]].argmax()])
            unread, cache = [_IDS[reply[-1]]], output.cache
        return book.policy(" ".join(reply))


def _encode(text: str) -> list[int]:
    return [_IDS[word] for word in text.split()]
