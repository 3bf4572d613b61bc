"""The internal ops, in a folder for each family."""
