"""The score of the Algonauts 2023 challenge."""

from torch import Tensor


def compute_challenge_score(r: Tensor, ceiling: Tensor) -> Tensor:
    """Return the percentage of explainable variance per vertex, with the organizers' edge cases.

    The challenge's score is the mean over all vertices of all subjects.

    Args:
        r: (n_vertices,) Pearson r on the test images. A negative r counts as 0.
        ceiling: (n_vertices,) explainable variance in [0, 1]. At 0, any positive r scores 100.
    """
    return (100 * r.clamp(min=0).square() / ceiling.where(ceiling != 0, 1e-14)).clamp(max=100)
