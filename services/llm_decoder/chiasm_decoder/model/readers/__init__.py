"""A reader is a function that turns transformers' config of one text model into an `Architecture`."""
