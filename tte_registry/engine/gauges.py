"""Says, without labels, whether the inputs have shifted and whether adapting helps."""

from dataclasses import replace

from tte_registry.engine.core import Engine
from tte_registry.engine.meters import Stats
from tte_registry.engine.statistics import RememberedStatistics

# Points of accuracy for each point of what is measured, fitted on the benchmark's tuning streams.
PER_WATCHED_GAIN = 2.8
# Over the root of the number of classes: among many, most changes go from one wrong to another.
PER_LABEL_THAT_STATISTICS_CHANGE = 1.3
FEWEST_CLASSES = 7  # That it was fitted on.


def read_stats(engine: Engine) -> Stats:
    stats, watched, statistics = engine.meters.read(), engine.guard.read(), engine.statistics
    adapted, answered = engine.meters.adapted_share.tolist()
    if not answered:
        return stats
    agreement, gain, shift = 1.0, 0.0, 0.0
    if watched and engine.guard.share is not None:
        share = float(engine.guard.share)
        agreement, gain = 1 - share * watched.changed, PER_WATCHED_GAIN * share * watched.gain
        shift = watched.doubt
    if isinstance(statistics, RememberedStatistics):
        changed = float(statistics.correction * statistics.changed)
        agreement *= 1 - changed
        classes = max(FEWEST_CLASSES, engine.network.signature.num_classes)
        gain += PER_LABEL_THAT_STATISTICS_CHANGE / classes**0.5 * changed
        shift = float(statistics.shift)
    stats = replace(stats, adapted_share=adapted / answered, shift=shift)
    has_labels = engine.network.interface.task.has_logits
    return replace(stats, agreement=agreement, gain=100 * gain) if has_labels else stats
