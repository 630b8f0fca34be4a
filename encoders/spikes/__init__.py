"""The trajectory regression of Zhang et al. 2024, and the scores of spike predictions."""
