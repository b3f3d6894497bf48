"""The serving layer, which takes a request from its messages to its answer without HTTP."""
