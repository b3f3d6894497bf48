"""One decoder replica on several workers: tensor and pipeline parallelism."""
