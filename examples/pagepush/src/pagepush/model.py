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
GRAMMAR_LR = 3e-3
GRAMMAR_PAGES = 4  # in a step
GRAMMAR_REPLIES = 2  # for each of them
_POSITIONS_A_SLOT = 9  # seven words of the prompt, one of the reply, and room for the client's
_IDS = {word: number for number, word in enumerate(VOCABULARY)}

transformers.logging.disable_progress_bar()


def create(folder: Path, books: Sequence[Phrasebook], seed: int) -> None:
    """Write a new model that knows which replies are legal, as an ordinary Hugging Face folder."""
    core = Tokenizer(models.WordLevel(_IDS, unk_token=END))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END).save_pretrained(folder)
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=len(_IDS),
        max_position_embeddings=_POSITIONS_A_SLOT * SLOTS,
        bos_token_id=None,
        eos_token_id=_IDS[END],
        **SHAPE,
    )
    network = transformers.LlamaForCausalLM(config)
    _teach_grammar(network, books, random.Random(seed))
    network.save_pretrained(folder)


def _teach_grammar(network: Any, books: Sequence[Phrasebook], rng: random.Random) -> None:
    """Imitate random policies, so that exploration starts among legal replies. Nothing here says which are good."""
    conditions = clients(held_out=False)
    optimizer = torch.optim.AdamW(network.parameters(), lr=GRAMMAR_LR)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1, end_factor=0, total_iters=GRAMMAR_STEPS)
    for _ in range(GRAMMAR_STEPS):
        for book in rng.sample(books, min(GRAMMAR_PAGES, len(books))):
            prompt = _encode(book.prompt(rng.choice(conditions)))
            texts = [book.reply(at_random(book.page, rng)) for _ in range(GRAMMAR_REPLIES)]
            replies = torch.tensor([_encode(f"{text} {END}") for text in texts])  # [replies, words]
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
        """Decode a policy greedily, taking the likeliest legal word for each resource in turn."""
        unread = _encode(book.prompt(client))
        cache = None
        reply = []
        for choices in book.choices:
            output = self._network(torch.tensor([unread]), cache=cache, logits_to_keep=1)
            legal_words = list(choices)
            logits = output.logits[0, -1, [_IDS[word] for word in legal_words]]
            best = legal_words[logits.argmax()]
            reply.append(best)
            unread = [_IDS[best]]
            cache = output.cache
        return book.policy(" ".join(reply))


def _encode(text: str) -> list[int]:
    return [_IDS[word] for word in text.split()]
