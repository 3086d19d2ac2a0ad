"""Plumbing that every layer may use: errors, files, and the data shipped with the package."""
