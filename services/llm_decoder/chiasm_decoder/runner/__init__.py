"""A step's chunks in, logits out, on each kind of device."""
