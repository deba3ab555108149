"""A training run: its plan, its parts, the loop, and what the loop does now and then."""
