"""The routes that neither OpenAI nor Anthropic defines, such as /tokenize and /v1/encode."""
