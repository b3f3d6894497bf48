"""The gateway: OpenAI requests in, token ids and tiles out, and back again."""
