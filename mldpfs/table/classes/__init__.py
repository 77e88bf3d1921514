"""Class numbers of a column."""
