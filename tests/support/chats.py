"""A byte-level tokenizer for real chat templates, and a model that follows a script."""

import re
from importlib import resources
from itertools import pairwise

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ENDS = ["<|im_end|>", "<|eot_id|>", "</s>", "<end_of_turn>", "<|user|>", "<|observation|>"]
SPECIAL = ["<s>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "[TOOL_CALLS]", "[ARGS]", *ENDS]
MARKERS = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\uff5cDSML\uff5c|\[/?[A-Z_]{4,}\]'
    r"|<(?:start|end)_of_\w+>|</?(?:think|tool_call|arg_key|arg_value|assistant)>"
)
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
UNKNOWN_CALLS = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "RUN {{ call.function.name }} WITH {{ call.function.arguments | tojson }} OK{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def real_template(name):
    """As the model's makers wrote it; TRL ships copies."""
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def original_templates():
    """The names of TRL's copies, without its own variants for training."""
    files = (resources.files("trl") / "chat_templates").iterdir()
    names = [file.name.removesuffix(".jinja") for file in files if file.name.endswith(".jinja")]
    return sorted(name for name in names if not name.endswith("_training"))


def family_tokenizer(template):
    """With every marker of the template as a special token, and an eos that most templates never write."""
    roles = ["<|system|>", "<|user|>", "<|assistant|>"] if "'<|' + message['role']" in template else []
    return byte_tokenizer(template, sorted({*MARKERS.findall(template), *roles, "<|constrain|>"}), "</s>")


def byte_tokenizer(template, special=SPECIAL, eos=None):
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_tokens(["hello", *(piece for step in SCRIPT[1:-1] for piece in step)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token=eos or ("</s>" if "[ARGS]" in template else "<|im_end|>"),
        extra_special_tokens=special,
        chat_template=template,
    )


@torch.no_grad()
def save_scripted(folder, tokenizer=None, script=SCRIPT):
    """Each token decides the next: the layers add nothing, and the head is a table."""
    tokenizer = tokenizer or byte_tokenizer(real_template("qwen2_5"))
    size = -(-len(tokenizer) // 8) * 8
    shape = {"hidden_size": size, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=size, eos_token_id=tokenizer.eos_token_id, **shape)
    model = transformers.LlamaForCausalLM(config)
    for weight in (model.model.layers[0].self_attn.o_proj.weight, model.model.layers[0].mlp.down_proj.weight):
        weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(size))
    model.lm_head.weight.zero_()
    steps = [[tokenizer.encode(piece)[0] for piece in step] for step in script]
    for before, after in pairwise(steps):
        for token in before:
            model.lm_head.weight[after, token] = 2.0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
