"""Buffers, the step loop, compilation and graph capture."""
