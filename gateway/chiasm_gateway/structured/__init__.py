"""Structured output: schemas, constraints and tool-call formats, and the grammars that enforce them."""
