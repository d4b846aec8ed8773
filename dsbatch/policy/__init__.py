"""Which sizes to run next. Pure functions over frozen dataclasses, free of torch."""
