"""Brings image embeddings from Redis and the encoders to the sequences that need them."""
