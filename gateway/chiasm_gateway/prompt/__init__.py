"""Prompt building: renders messages with the chat template and tokenizes them."""
