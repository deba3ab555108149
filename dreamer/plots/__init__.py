"""Curves, pictures and videos."""
