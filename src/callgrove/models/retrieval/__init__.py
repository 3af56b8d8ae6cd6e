"""Embedding models, which find the tools that a request needs."""
