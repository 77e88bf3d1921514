"""Arrow and NumPy helpers that do not depend on manifests or stores."""
