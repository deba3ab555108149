"""Devices, processes, signals and profiling."""
