"""A model in the user's own process, where the gateway calls the encoder and the decoder directly."""
