"""Log-probs that are normalised over each token's support: the few ids that a sampler could have drawn."""
