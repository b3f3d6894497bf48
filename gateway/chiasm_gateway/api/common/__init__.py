"""The request fields, parsing and reply helpers that several APIs share."""
