"""Chats: from messages to a prompt, and from a model's text to reasoning, an answer and tool calls."""
