"""The device under test, and how to wait for it and measure its memory."""

from collections.abc import Callable
from itertools import accumulate

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"


def wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def peak_bytes(work: Callable[[], object]) -> int:
    """The most tensor memory that `work` holds at once, beyond what was held before it."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))
