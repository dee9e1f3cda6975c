"""Finds the dropped turns that bear on a question."""
