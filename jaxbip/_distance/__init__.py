"""Integration points and Hellinger estimators."""
