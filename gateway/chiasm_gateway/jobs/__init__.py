"""The sandbox jobs that compile schemas and validate answers."""
