"""The losses on scores of positives and negatives."""
