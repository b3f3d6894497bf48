"""From a content part's URL or file id to its bytes, or to an open file for a video."""
