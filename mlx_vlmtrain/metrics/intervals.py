"""Gives 95% intervals for scores that are a sum of parts over a sum of wholes.

Rows about one picture tend to be right or wrong together, so the arrays here have one entry for each group of such
rows. A few groups cannot show how much a score varies. So each interval adds pseudo-counts at both ends of the
score's range, and none has a width of zero.
"""

from collections.abc import Sequence

import numpy as np

Z = 1.96  # standard errors on each side


def ratio(parts: np.ndarray, wholes: np.ndarray) -> float:
    return float(parts.sum() / wholes.sum()) if wholes.sum() else 0.0


def interval(parts: np.ndarray, wholes: np.ndarray, is_bounded: bool = True) -> list[float]:
    """Returns Wilson's interval, for as many independent right-or-wrong rows as would be equally precise.

    For such rows themselves it is exactly Wilson's. A score that is not from 0 to 1 is first scaled to that range.
    """
    values, weights = _values(parts, wholes)
    if not len(values):
        return [0.0, 1.0]
    least = min(2 * values.min(), 0)
    most = 1 if is_bounded and values.max() <= 1 else max(2 * values.max(), 1)
    values = (values - least) / (most - least)
    share, count = float(weights @ values), 1 / float(weights @ weights)
    # The variance with Z² / 2 groups added at 0 and at 1, as a share of the most that a score from 0 to 1 can have.
    mean = (count * share + Z**2 / 2) / (count + Z**2)
    square = (count * (_variance(values, weights) + share**2) + Z**2 / 2) / (count + Z**2)
    count /= min((square - mean**2) / (mean * (1 - mean)), 1)
    centre = share + Z**2 / (2 * count)
    spread = Z * (max(share * (1 - share), 0) / count + Z**2 / (4 * count**2)) ** 0.5
    ends = (np.array([centre - spread, centre + spread]) / (1 + Z**2 / count)).clip(0, 1)
    return (least + (most - least) * ends).tolist()


def difference_interval(first: np.ndarray, second: np.ndarray, is_bounded: bool = True) -> tuple[float, float]:
    """Returns Bonett and Price's interval for the first score less the second, extended to any score.

    Each array is (groups, 2): the part and the whole of each group. A group that is hard for both adds no width.
    """
    ratios = [ratio(*side.T) for side in (first, second)]
    difference = ratios[0] - ratios[1]
    wholes = first[:, 1] + second[:, 1]
    if not wholes.any():
        return -1.0, 1.0
    # A group's pull is how far it moves the difference.
    pulls = [(side[:, 0] - own * side[:, 1]) / (side[:, 1].sum() or 1) for side, own in zip((first, second), ratios)]
    gaps, weights = _values(pulls[0] - pulls[1], wholes / wholes.sum())
    count = 1 / float(weights @ weights)
    is_share = is_bounded and all(
        (side[:, 0] >= 0).all() and (side[:, 0] <= side[:, 1]).all() for side in (first, second)
    )
    most = 1 if is_share else max(2 * float(np.abs(gaps + difference).max()), 1)
    mean = count * difference / (count + 2)
    square = (count * (_variance(gaps, weights) + difference**2) + 2 * most**2) / (count + 2)
    spread = Z * ((square - mean**2) / (count + 2)) ** 0.5
    return max(mean - spread, -most), min(mean + spread, most)


def paired_t(first: Sequence[float], second: Sequence[float]) -> float:
    """Returns the mean of the first less the second in standard errors, over as many groups as both have."""
    gaps = np.array([one - other for one, other in zip(first, second)])
    if len(gaps) < 2 or not gaps.any():
        return 0.0
    # A group with no difference is added, since a few equal gaps would otherwise seem to have no error at all.
    return float(gaps.mean() / (np.append(gaps, 0).std(ddof=1) / len(gaps) ** 0.5))


def optimism_of_best(scores: np.ndarray, draws: int = 1000) -> float:
    """Estimates by how much the best of several candidates owes its score to the very rows that chose it.

    `scores` is (candidates, groups, 2). The choice is made again on each bootstrap sample of the groups, and scored on
    the groups that the sample leaves out (BBC-CV: Tsamardinos et al., 2018, arXiv:1708.07180).
    """
    groups = scores.shape[1]
    counts = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), draws)  # (draws, groups)
    inside, outside = (np.einsum("dg,cgk->dck", weights, scores) for weights in (counts, counts == 0))
    chosen = (inside[..., 0] / inside[..., 1].clip(1e-9)).argmax(axis=1)
    unseen = outside[np.arange(draws), chosen]
    return max(max(ratio(*own.T) for own in scores) - ratio(*unseen.T), 0.0) if unseen[:, 1].any() else 0.0


def _values(parts: np.ndarray, wholes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the score and the weight of each group that has a whole."""
    counted = wholes > 0
    return parts[counted] / wholes[counted], wholes[counted] / (wholes.sum() or 1)


def _variance(values: np.ndarray, weights: np.ndarray) -> float:
    """Returns a variance in which a group counts by the square of its weight, as it does in the weighted mean's."""
    return float(np.average((values - weights @ values) ** 2, weights=weights**2))
