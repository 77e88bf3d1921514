"""Physical removal of rows."""
