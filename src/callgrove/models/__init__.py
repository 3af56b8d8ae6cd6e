"""Unmodified transformers models: finding, loading and running them."""
