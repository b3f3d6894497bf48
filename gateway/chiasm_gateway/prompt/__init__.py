"""Messages → token ids, and token ids → text."""
