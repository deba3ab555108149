"""The parts of a training run that join replay, learning and the run directory."""
