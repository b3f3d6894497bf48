"""Output processing: turns generated token ids into reasoning, text and tool calls."""
