"""The HTTP server code that the gateway, the encoder and the decoder share."""
