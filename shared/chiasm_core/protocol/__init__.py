"""The interfaces and messages between the services, and their cache keys."""
