"""Launch scripts of any tool: their flags and launcher, and edits to both."""
