"""Answer queries from agents: conversations, tool calls, and serve mode. Nothing here knows a dialect."""
