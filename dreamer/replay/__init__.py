"""Storing rows and drawing windows of them."""
