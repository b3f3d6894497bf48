"""What the encoder and the decoder compute with. Unlike the rest of core, this package needs torch."""
