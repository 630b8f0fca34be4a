"""Readers of spike formats."""
