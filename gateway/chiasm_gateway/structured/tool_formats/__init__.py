"""The formats in which models write tool calls. Each has a grammar and a streaming parser."""
