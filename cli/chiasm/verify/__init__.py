"""`chiasm verify`: compares the served model's log-probabilities with those of transformers."""
