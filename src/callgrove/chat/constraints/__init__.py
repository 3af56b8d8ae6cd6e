"""Constrained sampling: what a caller asks of a reply, as a grammar that llguidance enforces.

Read `options` (what can be asked), `frames` (how the model writes calls), `arguments` (schemas as
rules), `grammars` (the whole reply), `matching` (masks) and `plans` (one call, start to end).
"""
