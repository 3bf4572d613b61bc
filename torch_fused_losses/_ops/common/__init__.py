"""What every loss shares: its options, the row table, and the objective."""
