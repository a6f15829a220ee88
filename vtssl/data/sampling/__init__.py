"""Samplers, which choose the records of each batch."""
