"""The order in which a domain's images arrive. Each function returns indices into `labels`."""

import random

import numpy as np

from tte_registry.errors import TTEError

#: The label-shift protocol draws with this seed whatever the run's is (Niu et al., ICLR 2023).
_DRAW_SEED = 2022
_DIRICHLET_ATTEMPTS = 100


def default_block_size(labels: np.ndarray) -> int:
    """Twice the mean size of a class: the published 100 on ImageNet-C."""
    return round(2 * len(labels) / len(np.unique(labels)))


def label_shift(labels: np.ndarray, seed: int, imbalance: float, block_size: int) -> np.ndarray:
    """One block per class, in which that class is `imbalance` times as likely as any other.

    Images are drawn with replacement. The generators and the order of their calls are those
    that give the index files published with SAR, for seeds 2022 to 2025.
    """
    members = _members(labels)
    count = len(members)
    shuffler = random.Random(seed)
    for _ in range(7):  # one shuffle for each of the authors' ratios; theirs is the seventh
        favoured = list(range(count))
        shuffler.shuffle(favoured)

    generator = np.random.RandomState(_DRAW_SEED)
    blocks = []
    for label in favoured:
        odds = np.ones(count)
        odds[label] = imbalance
        blocks.append(generator.choice(count, block_size, p=odds / odds.sum()))
    drawn = np.concatenate(blocks)

    order = np.empty_like(drawn)
    for label, places in zip(np.unique(drawn), _members(drawn), strict=True):
        order[places] = members[label][generator.randint(0, len(members[label]), len(places))]
    return order


def dirichlet(labels: np.ndarray, generator: np.random.Generator, delta: float) -> np.ndarray:
    """Every image once, in one chunk per class, grouped by class (Gong et al., NeurIPS 2022).

    A class is shared among the chunks by a Dirichlet draw: the smaller `delta`, the fewer
    chunks it reaches and the longer its runs.
    """
    members = [generator.permutation(rows) for rows in _members(labels)]
    count = len(members)
    # The published floor of 10 is a fifth of a chunk on ImageNet-C, and out of reach on less.
    floor = min(10, len(labels) // count // 5)
    for _ in range(_DIRICHLET_ATTEMPTS):
        chunk_of, sizes = np.empty_like(labels), np.zeros(count, dtype=int)
        for rows in members:
            # Drawing among the open chunks alone is the same as zeroing and renormalising.
            open_chunks = np.flatnonzero(sizes < len(labels) / count)
            shares = generator.dirichlet(np.full(len(open_chunks), delta))
            cuts = (shares.cumsum()[:-1] * len(rows)).astype(int)
            taken = np.diff(cuts, prepend=0, append=len(rows))
            chunk_of[rows] = open_chunks.repeat(taken)
            sizes[open_chunks] += taken
        if sizes.min() >= floor:
            rows = np.concatenate(members)
            groups, group_of = np.unique(
                chunk_of[rows] * (labels.max() + 1) + labels[rows], return_inverse=True
            )
            return rows[np.lexsort((generator.permutation(len(groups))[group_of], chunk_of[rows]))]
    raise TTEError(f"Dirichlet delta {delta} keeps leaving a chunk under {floor} images: raise it")


def _members(labels: np.ndarray) -> list[np.ndarray]:
    """The rows of each class that is present, by ascending class and row."""
    rows = np.argsort(labels, kind="stable")
    return np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1)
