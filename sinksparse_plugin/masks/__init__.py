"""Calibrated block masks and their file. docs/formats.md describes the format."""
