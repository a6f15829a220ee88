"""Towers for use without vtssl."""
