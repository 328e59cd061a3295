"""From messages to token ids, and back. docs/chat.md says what users can rely on, and `renderer.Chat` is the way in."""
