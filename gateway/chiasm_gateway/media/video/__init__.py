"""Samples a video's frames and preprocesses them into tiles. `job` runs in a sandbox."""
