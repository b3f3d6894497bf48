"""The HTTP fronts: each parses its own request bodies, calls `serving`, and writes its own replies."""
