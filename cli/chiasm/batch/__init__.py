"""`chiasm batch`: runs many requests, and resumes from its results file after an interruption."""
