"""Views of records, for a terminal of 80 columns or a pipe."""
