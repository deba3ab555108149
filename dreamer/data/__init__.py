"""Logged episodes: reading them into rows, and writing them as files."""
