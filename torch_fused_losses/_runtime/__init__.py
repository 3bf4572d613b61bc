"""Defining and calling an op: its arguments, its device, its launches, and the private APIs that these need."""
