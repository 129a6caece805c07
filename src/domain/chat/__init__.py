"""Conversations, and how models write reasoning and tool calls."""
