"""PDFs, read as one image for each page. `job` and `fonts` run in a sandbox."""
