"""Weighted sampling: `balance_by` and `weight_by`."""
