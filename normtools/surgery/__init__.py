"""Structural edits: swap, freeze, sync and fold."""
