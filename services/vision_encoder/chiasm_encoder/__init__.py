"""The vision encoder: tiles in, projected rows out."""
