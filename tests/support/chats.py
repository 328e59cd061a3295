"""A byte-level tokenizer for real chat templates, and a model that follows a script."""

from importlib import resources
from itertools import pairwise

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ENDS = ["<|im_end|>", "<|eot_id|>", "</s>", "<end_of_turn>", "<|user|>", "<|observation|>"]
SPECIAL = ["<s>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "[TOOL_CALLS]", "[ARGS]", *ENDS]
GOOD, BAD = '"arguments":{"b":2,"a":1.0}}', '"arguments":oops'
# The model says "hello" as two tokens where the tokenizer would use one, then makes a call that may be malformed.
SCRIPT = [["\n"], ["he"], ["llo"], ["<tool_call>"], ['{"name":"add",'], [GOOD, BAD], ["</tool_call>"], ["<|im_end|>"]]
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds.",
        "parameters": {"type": "object", "properties": {"a": {"type": "number"}, "note": {"type": "string"}}},
    },
}


def real_template(name):
    """As the model's makers wrote it; TRL ships copies."""
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def byte_tokenizer(template):
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_tokens(["hello", *(piece for step in SCRIPT[1:-1] for piece in step)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>" if "[ARGS]" in template else "<|im_end|>",
        extra_special_tokens=SPECIAL,
        chat_template=template,
    )


@torch.no_grad()
def save_scripted(folder):
    """Each token decides the next: the layers add nothing, and the head is a table."""
    tokenizer = byte_tokenizer(real_template("qwen2_5"))
    size = -(-len(tokenizer) // 8) * 8
    shape = {"hidden_size": size, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=size, eos_token_id=tokenizer.eos_token_id, **shape)
    model = transformers.LlamaForCausalLM(config)
    for weight in (model.model.layers[0].self_attn.o_proj.weight, model.model.layers[0].mlp.down_proj.weight):
        weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(size))
    model.lm_head.weight.zero_()
    steps = [[tokenizer.encode(piece)[0] for piece in step] for step in SCRIPT]
    for before, after in pairwise(steps):
        for token in before:
            model.lm_head.weight[after, token] = 2.0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
