"""Annotations, splits, packages, drafts, lineage, erase and gc."""
