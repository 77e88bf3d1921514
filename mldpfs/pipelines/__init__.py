"""Integrations with Kubeflow, gokart and Ray. Each needs the package extra of the same name."""
