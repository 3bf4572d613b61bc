"""The losses and statistics over a vocabulary that is sharded across ranks."""
