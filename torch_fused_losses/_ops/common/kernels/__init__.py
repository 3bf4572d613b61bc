"""The Triton code and launch plans that several families share."""
