"""`chiasm convert`: documents to Markdown, one request for each page."""
