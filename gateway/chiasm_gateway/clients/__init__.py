"""The gateway's side of the encoders and decoders."""
