"""`chiasm bench`: sends the same workloads to several OpenAI-compatible servers and compares them."""
