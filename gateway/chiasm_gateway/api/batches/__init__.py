"""OpenAI's Batch API: its state in the files' store, the workers that run batches, and its routes."""
