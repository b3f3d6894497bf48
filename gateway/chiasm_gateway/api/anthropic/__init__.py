"""Anthropic's Messages API: its bodies in, and its replies out."""
