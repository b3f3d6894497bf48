"""Brings tiles' rows from Redis and the encoders to the sequences that need them."""
