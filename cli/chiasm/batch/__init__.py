"""`chiasm batch`: many requests, with results that outlive an interruption."""
