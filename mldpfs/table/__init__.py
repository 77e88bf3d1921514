"""Views and writers over manifests. Nothing here knows a name or a version number."""
