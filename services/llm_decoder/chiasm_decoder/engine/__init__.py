"""The engine's step loop, and the thread that runs it."""
