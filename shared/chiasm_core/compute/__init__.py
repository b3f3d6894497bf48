"""Weights, kernels and backends for the encoder and the decoder. Only this part of core needs torch."""
