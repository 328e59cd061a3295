"""What each family of models writes, spelled out apart from the product's own tables."""

import json
from dataclasses import dataclass, replace

BAR, LOW = "\uff5c", "\u2581"  # in DeepSeek's markers


def deepseek(text):
    return text.replace("|", BAR).replace("_", LOW)


def hermes(arguments):
    return f"<tool_call>\n{json.dumps({'name': 'add', 'arguments': arguments})}\n</tool_call>"


def qwen_coder(arguments):
    listed = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=add>\n{listed}</function>\n</tool_call>"


def glm(arguments):
    listed = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>add{listed}</tool_call>"


def gemma(arguments):
    values = {key: f'<|"|>{value}<|"|>' if isinstance(value, str) else value for key, value in arguments.items()}
    return "<|tool_call>call:add{" + ",".join(f"{key}:{value}" for key, value in values.items()) + "}<tool_call|>"


def python(arguments):
    return "add(" + ", ".join(f"{key}={value!r}" for key, value in arguments.items()) + ")"


def dsml(arguments):
    tag = f"{BAR}DSML{BAR}"
    listed = "".join(
        f'<{tag} parameter name="{key}" string="{json.dumps(isinstance(value, str))}">{value}</{tag} parameter>\n'
        for key, value in arguments.items()
    )
    return f'<{tag} invoke name="add">\n{listed}</{tag} invoke>\n'


def muse(arguments):
    listed = "".join(f'<atem:parameter name="{key}">{value}</atem:parameter>\n' for key, value in arguments.items())
    body = f'<atem:invoke name="add">\n{listed}</atem:invoke>'
    return f" to=add<|message|><atem:function_calls>\n{body}\n</atem:function_calls>"


def around(before, after):
    return lambda arguments: before + json.dumps(arguments) + after


@dataclass(frozen=True)
class Family:
    end: str = "<|im_end|>"
    call: object = hermes  # from a call's arguments to its text
    calls: str = "{}"  # what is around all of a turn's calls
    between_calls: str | None = "\n"  # None: it makes one call a turn
    end_of_calls: str | None = None
    thinks: tuple[str, str] = ("<think>\n", "\n</think>\n\n")
    answer: str = "{}"

    def reply(self, prompt, reasoning, answer="", calls=()):
        opening, closing = self.thinks
        thinking = ("" if prompt.rstrip().endswith(opening.strip()) else opening) + reasoning + closing
        if not calls:
            return thinking + self.answer.replace("{}", answer) + self.end
        written = (self.between_calls or "").join(map(self.call, calls))
        return thinking + self.calls.replace("{}", written) + (self.end_of_calls or self.end)


DEEPSEEK = Family(deepseek("<|end_of_sentence|>"))
DEEPSEEK_V3 = replace(
    DEEPSEEK,
    call=around(deepseek("<|tool_call_begin|>function<|tool_sep|>add\n```json\n"), deepseek("\n```<|tool_call_end|>")),
    calls=deepseek("<|tool_calls_begin|>{}<|tool_calls_end|>"),
)
DEEPSEEK_V3_1 = replace(
    DEEPSEEK_V3, call=around(deepseek("<|tool_call_begin|>add<|tool_sep|>"), deepseek("<|tool_call_end|>"))
)
GEMMA_4 = Family("<turn|>", gemma, "{}", "", "<|tool_response>", ("<|channel>thought\n", "\n<channel|>"))
MISTRAL = Family("</s>", around("[TOOL_CALLS]add[ARGS]", ""), between_calls="", thinks=("[THINK]", "[/THINK]"))
LLAMA = Family("<|eot_id|>", around('{"name": "add", "parameters": ', "}"), between_calls=None)
LFM = Family(call=python, calls="<|tool_call_start|>[{}]<|tool_call_end|>", between_calls=", ")

# By the start of a template's name. The longest that fits wins, and the rest write as Qwen3 does.
FAMILIES = {
    "": Family(),
    "cohere": Family("<|END_OF_TURN_TOKEN|>"),
    "cohere2": Family("<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
    "deepseek": DEEPSEEK,
    **dict.fromkeys(["deepseekv3_v2", "deepseekv3_v4"], DEEPSEEK_V3),
    **dict.fromkeys(["deepseekv3_v5", "deepseekv3_v6"], DEEPSEEK_V3_1),
    "deepseekv4": replace(DEEPSEEK, call=dsml, calls=f"<{BAR}DSML{BAR} calls>\n{{}}</{BAR}DSML{BAR} calls>"),
    "gemma": Family("<end_of_turn>"),
    **dict.fromkeys(["gemma4", "diffusion_gemma"], GEMMA_4),
    **dict.fromkeys(["gemma4_v2", "gemma4_v6"], replace(GEMMA_4, end_of_calls=None)),
    "glm": Family("<|user|>", glm, end_of_calls="<|observation|>"),
    "gptoss": Family(
        "<|return|>",
        around("<|channel|>commentary to=functions.add <|constrain|>json<|message|>", ""),
        between_calls=None,
        end_of_calls="<|call|>",
        thinks=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer="<|channel|>final<|message|>{}",
    ),
    **dict.fromkeys(["idefics", "smolvlm"], Family("<end_of_utterance>")),
    "inkling": Family(
        "<|end_message|><|content_model_end_sampling|>",
        around('add<|content_invoke_tool_json|>{"name":"add","args":', "}"),
        between_calls="<|end_message|><|message_model|>",
        thinks=("<|content_thinking|>", "<|end_message|><|message_model|>"),
        answer="<|content_text|>{}",
    ),
    "laguna": Family("</assistant>", glm),
    **dict.fromkeys(["lfm2_2_5", "lfm2_v2"], LFM),
    **dict.fromkeys(["llama3", "llama3_1_v2"], Family("<|eot_id|>")),
    **dict.fromkeys(["llama3_1", "llama3_2"], LLAMA),
    **dict.fromkeys(["llava", "mistral"], Family("</s>")),
    **dict.fromkeys(["mistral_large", "mistral_medium"], MISTRAL),
    "muse": Family(
        "<|eot|>",
        muse,
        between_calls="<|eom|><|start|>assistant",
        thinks=(" to=self<|message|>", "<|eom|><|start|>assistant"),
        answer=" to=user<|message|>{}",
    ),
    **dict.fromkeys(["nemotron", "qwen3_5", "qwen3_6", "qwen3_8", "qwen3_coder"], Family(call=qwen_coder)),
    "olmo3_instruct": Family(call=python, calls="<function_calls>{}</function_calls>"),
    **dict.fromkeys(["phi3", "phi4_mini"], Family("<|end|>")),
}


def family_of(name):
    return FAMILIES[max(filter(name.startswith, FAMILIES), key=len)]
