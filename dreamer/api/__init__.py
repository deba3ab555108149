"""What a Python user holds: `fit`, a run, a policy and a world model."""
