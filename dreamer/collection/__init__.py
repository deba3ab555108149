"""Stepping environments with the current policy, here or in other processes."""
