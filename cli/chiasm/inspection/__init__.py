"""`chiasm inspect`: reports a model's memory needs and token costs, without downloading its weights."""
