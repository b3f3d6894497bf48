"""The routes for embeddings and scores, in the forms of OpenAI, vLLM and Cohere."""
