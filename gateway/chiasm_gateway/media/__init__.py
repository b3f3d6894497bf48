"""A request's images, PDFs, videos and embeddings, from their sources to preprocessed tiles."""
