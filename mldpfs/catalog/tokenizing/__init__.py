"""The functions that `tokenize_column` maps over text and conversations."""
