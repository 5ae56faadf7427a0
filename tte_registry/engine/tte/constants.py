"""The safeguards' constants, each with its unit and its reason."""

from typing import NamedTuple

from torch import Tensor


class Ramp(NamedTuple):
    """0 up to `start`, 1 from `end`, and a straight line between: no decision is a cliff."""

    start: float
    end: float

    def __call__(self, value: Tensor) -> Tensor:
        return ((value - self.start) / (self.end - self.start)).clamp_(0, 1)


# The equations of the paper
ANCHOR_SAMPLES = 64  # Samples. `Ensemble.anchor` is a share for this many: the paper's batch.
BIAS_SAMPLES = 128  # Samples. The bias's memory, short enough to keep up with a collapse.

# The watch, and the recentring
MEMORY = 512  # Samples, of every mean. Less is noise, and more outlives a change of shift.
PRIOR = 64  # Samples. Each mean starts from this many zeros, so a few samples decide nothing.
WATCH_EVERY = 8  # Samples. One in so many meets the source too, for an eighth of a pass.
WATCH_GATHERED_EVERY = 4  # Samples. The same among gathered ones, which are few.
DOUBT = Ramp(0.1, 0.16)  # Entropy over (ln K)^1.5. Clean data stays below, at 7 to 1,000 classes.
CREDIT_PER_CHANGE = 0.1  # Probability. Learning changes few labels on clean data, many on shifted.
TRUST = Ramp(0.01, 0.03)  # Gain, as a share of samples. It starts above the gain's noise.
SKEW = Ramp(0.15, 0.25)  # Share of the source's votes. Evening out a real one wears accuracy down.
DOMINANCE = Ramp(0.35, 0.6)  # The same. Such a class may be real or a bias.
SPARE_VOTES = 3.0  # Votes that a class may gain by chance, beyond an even share.
ALARM = -0.05  # Gain. Below it the adapter has collapsed, and is rolled back.
SLOWEST_PACE = 1 / 8  # Of the learning rate, which each roll-back halves. Learning never stops.
GOOD_SAMPLES = 2048  # Samples. The good state lags by so many, and the pace doubles in as many.
LARGEST_LIFT = 1.0  # Nats. A class that is rare, or that the head holds down, stays so.
SPREAD_PRIOR = 0.2  # The usual variance's share in a class's, so that none is stretched far.
LOG_PROBABILITY_FLOOR = -30.0  # Nats. Bounds the pull of one row, or of a masked class.

# Odd inputs
WILD = 4.0  # Times the usual input's root mean square. A white image has 2.6; one in 0 to 255, 500.

# BatchNorm's remembered statistics
SHIFT = Ramp(0.02, 0.03)  # Bhattacharyya distance. One clean class gives up to 0.02, noise 0.03.
SLIGHT_SHIFT = Ramp(0.008, 0.012)  # The same. Clean classes in a mix give up to 0.008.
ONSET = Ramp(0.012, 0.02)  # The same. From here a measurement displaces quieter ones before it.
ONE_CLASS = 0.012  # The same. What a measurement of one class adds to it.
UNEXPLAINED = Ramp(0.011, 0.015)  # The same, of one measurement, less what its classes add.
SHALLOW_WEIGHT = 0.4  # Of the first layers' distance, which one class's colours take to 0.04.
NEEDED = Ramp(0.2, 0.3)  # Share of labels that a correction changes. Below, it mostly did harm.
LABELS_PER_CERTAINTY = 2.0  # What that share loses for each fall of the top probability.
MEASURED = 16  # Samples of one measurement. Fewer would look shifted by chance.
MEASUREMENTS = 16  # Measurements that are remembered. Fewer would follow runs of one class.
VARIETY = Ramp(0.015, 0.025)  # Distance of one sample. Street scenes have 0.01, any photos 0.035.
LARGEST_SPREAD = 0.04  # The same. A sample that is further off is more likely of another shift.
