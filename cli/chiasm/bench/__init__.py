"""`chiasm bench`: the same work for any OpenAI-style servers, measured side by side."""
