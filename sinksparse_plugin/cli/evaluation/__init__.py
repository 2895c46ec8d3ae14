"""Comparing sparse outputs with dense ones. Frames are arrays of shape (frames, height, width, 3), from 0 to 1."""
