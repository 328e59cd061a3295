"""The built-in `reward_model` reward."""

from collections.abc import Sequence
from typing import Any

from tercet.data.messages import text_of as text_in
from tercet.data.tasks import Messages, Prompt
from tercet.rewards.answers import messages_without_thinking, text_of


class RewardModel:
    """A Hugging Face sequence classifier, fed as TRL feeds one. It is loaded once, before the worker forks."""

    def __init__(
        self, path: str, label: int = 0, device: str = "cpu", trust_remote_code: bool = False, thinking: bool = False
    ) -> None:
        import torch
        import transformers

        torch.set_num_threads(1)  # a pool of threads would not survive the fork
        transformers.logging.disable_progress_bar()
        self._label, self._device, self._shows_thinking = label, device, thinking
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
        self._model: Any
        self._model, found = transformers.AutoModelForSequenceClassification.from_pretrained(
            path, trust_remote_code=trust_remote_code, output_loading_info=True
        )
        if found["missing_keys"]:
            raise ValueError(f"{path} is no trained reward model: it has no weights for {min(found['missing_keys'])}")
        self._model.eval().requires_grad_(False)

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[Any]) -> list[float]:
        model = self._model.to(self._device)
        scores = []
        for prompt, completion in zip(prompts, completions, strict=True):
            inputs = self._encode(prompt, completion).to(self._device)
            scores.append(model(**inputs).logits[0, self._label].item())
        return scores

    def _encode(self, prompt: Prompt, completion: Any) -> Any:
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        if not self._shows_thinking:
            completion = messages_without_thinking(completion)
        if isinstance(prompt, list):
            prompt, completion = _with_plain_content(prompt), _with_plain_content(completion)
            if self._tokenizer.chat_template:
                return self._tokenizer.apply_chat_template(prompt + completion, return_tensors="pt", return_dict=True)
            prompt = "".join(f"{message.get('content', '')}\n" for message in prompt)
        return self._tokenizer(prompt + text_of(completion), return_tensors="pt")


def _with_plain_content(messages: Messages) -> Messages:
    """Messages with text in place of lists of parts, which few reward models' templates take."""
    return [
        message | {"content": text_in(message["content"])} if isinstance(message.get("content"), list) else message
        for message in messages
    ]
