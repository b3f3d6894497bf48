"""The gateway's clients of the encoders and decoders: discovery, routing and failover."""
