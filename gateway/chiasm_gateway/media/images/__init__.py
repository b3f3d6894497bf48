"""Decodes image files to upright RGB pixels, as a viewer displays them."""
