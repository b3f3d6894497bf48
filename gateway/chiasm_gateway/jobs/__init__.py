"""What runs in a sandbox. Each job starts a new interpreter, so these modules import little."""
