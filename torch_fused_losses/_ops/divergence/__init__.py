"""The divergence between a student's and a teacher's output layers."""
