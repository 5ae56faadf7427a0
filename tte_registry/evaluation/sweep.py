"""A sweep: many runs in one folder, each kept under a digest of what it depends on."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from tte_registry.data.datasets import Dataset
from tte_registry.errors import TTEError
from tte_registry.evaluation.executors import Executor, Task
from tte_registry.evaluation.experiment import folder_name
from tte_registry.evaluation.jobs import Job
from tte_registry.evaluation.results import MANIFEST, RESULT, write_json


def sweep(
    jobs: Iterable[Job],
    out: Path,
    execute: Executor,
    on_done: Callable[[Job, str], None] = lambda job, outcome: None,
) -> list[tuple[Job, str]]:
    """Run the jobs that have no result in `out` yet. Returns those that failed, with the cause.

    `on_done` hears of each job once: "kept", "finished", or the cause of its failure.
    """
    failures = []
    for job, outcome in _outcomes(list(jobs), out, execute):
        on_done(job, outcome)
        if outcome not in ("kept", "finished"):
            failures.append((job, outcome))
    return failures


def _outcomes(jobs: list[Job], out: Path, execute: Executor) -> Iterator[tuple[Job, str]]:
    open_dataset = cache(Dataset)
    entries, pending = [], dict[Path, list[Job]]()
    for job in jobs:
        folder = None
        try:
            folder = f"runs/{folder_name(job.settings, open_dataset)}"
        except (TTEError, OSError) as error:
            yield job, str(error)
        else:
            if (out / folder / RESULT).exists():
                yield job, "kept"
            else:
                pending.setdefault((out / folder).resolve(), []).append(job)
        entries.append(
            {
                "name": str(job),
                "folder": folder,
                "label": job.label,
                "published": job.published,
                "published_for": job.published_for,
            }
        )
    # Reports read this list, so runs that an earlier version of the sweep made stay out of them.
    write_json(out / MANIFEST, {"runs": entries})
    if pending:
        tasks = [Task(same[0].settings, folder) for folder, same in pending.items()]
        for task, error_message in execute(tasks):
            yield from ((job, error_message or "finished") for job in pending[task.out])
