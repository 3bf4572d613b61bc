"""The embedding bag, and its optimizer in backward."""
