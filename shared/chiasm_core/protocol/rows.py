from chiasm_core.protocol.messages import EMBEDDINGS_HEADER

HEADER = EMBEDDINGS_HEADER
