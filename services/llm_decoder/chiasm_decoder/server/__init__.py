"""The decoder as a service: request validation, the service object, its HTTP app and its metrics."""
