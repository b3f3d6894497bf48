"""The syntaxes in which models write tool calls: for each, its grammar and how it is read."""
