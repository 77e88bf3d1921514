"""Stores on Google Cloud Storage and Azure Blob Storage."""
