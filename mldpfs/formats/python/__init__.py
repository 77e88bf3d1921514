"""Python, NumPy, pandas and PyTorch values as Arrow tables."""
