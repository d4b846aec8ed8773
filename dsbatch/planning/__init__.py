"""Pure calculations on measurements: where to cut, and which candidates are worth a look."""
