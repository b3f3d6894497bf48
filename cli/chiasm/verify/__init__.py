"""`chiasm verify`: the served model's log-probabilities against transformers'."""
