"""Exact values for games that can be enumerated, in sequence form."""
