"""What the services share: settings, wire messages, keys, the store, checkpoints and families."""
