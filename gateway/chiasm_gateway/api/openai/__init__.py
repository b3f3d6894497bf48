"""OpenAI's wire formats, translated to and from the pipeline's own types."""
