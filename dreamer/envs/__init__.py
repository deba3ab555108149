"""dm_control and Gymnasium behind one protocol."""
