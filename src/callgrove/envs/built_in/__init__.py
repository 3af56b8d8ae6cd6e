"""Environments that come with their tasks. Each is one file, to be read and copied."""
