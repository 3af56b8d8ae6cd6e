"""Advantages and losses: plain functions to use, or to copy and change."""
