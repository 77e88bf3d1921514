"""Loading blocks and gathering their rows into batches."""
