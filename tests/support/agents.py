"""An agent that talks to the prompt builder and the parser as the endpoint does, with replies that a test dictates."""

import json
import random

from support.chats import ADD, family_tokenizer, real_template
from tercet.chat.renderer import Chat
from tercet.v1.episodes_pb2 import Completion
from tercet_explorer.apis import openai
from tercet_explorer.engine.base import Reply
from tercet_explorer.serve.conversations import Conversation
from tercet_explorer.serve.reading import ReplyReader


def chat_with(config, template, tokenizer=family_tokenizer):
    """`template` is the name of one of TRL's, or its text."""
    chat = Chat(config, config.model.path)
    chat.tokenizer = tokenizer(template if "{" in template else real_template(template))
    return chat


class Agent:
    def __init__(self, chat, tools=(ADD,), *, sends="content", **fields):
        """`sends` is how it hands reasoning back: in the `content`, `apart` from it, or `both`."""
        self.chat, self.tools, self.sends, self.fields, self.recorded = chat, list(tools), sends, fields, {}
        self.messages = [{"role": "user", "content": "hi"}]

    def conversation(self):
        body = json.dumps({"messages": self.messages, "tools": self.tools, **self.fields})
        return Conversation(self.chat, openai.parse_either(body).as_query())

    def prompt(self):
        conversation = self.conversation()
        known = [self.recorded[key] for key in conversation.turn_keys if key in self.recorded]
        return conversation.prompt_tokens(known[-1] if known else None)

    def hear(self, *pieces, stops=(), runs_stops=(), ending="stop"):
        """Each piece is tokenized alone. Returns the ids so far."""
        conversation, prompt = self.conversation(), self.prompt()
        tokens = [token for piece in pieces for token in self.chat.encode_rendered(piece)]
        reply = Reply(random.Random(), tokens, finish_reason=ending)
        self.reader = ReplyReader(reply, self.chat, conversation.parser(), stops, runs_stops=runs_stops)
        self.reader.advance()
        self.reply = parsed = self.reader.parsed
        key, tokens = conversation.key_with_reply(parsed), tokens[: self.reader.length]
        self.recorded[key] = Completion(prompt_tokens=prompt, choices=[{"tokens": tokens, "turn_key": key}])
        self.messages.append(
            {
                "role": "assistant",
                "content": (parsed.answer if self.sends == "apart" else parsed.content) or None,
                "reasoning_content": None if self.sends == "content" else parsed.reasoning,
                "tool_calls": [call.as_openai() for call in parsed.calls],
            }
        )
        return prompt + tokens

    def tell(self, role, content, **fields):
        self.messages.append({"role": role, "content": content, **fields})

    def full_rendering(self):
        return self.chat.encode_rendered(self.conversation().text)

    def text(self, tokens):
        return self.chat.decode(tokens, special=True)
