"""The decoder: token ids and spans in, token ids out."""
