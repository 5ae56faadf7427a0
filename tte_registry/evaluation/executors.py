"""Where a sweep's runs execute: in local processes, or on a Ray cluster."""

import logging
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from tte_registry.data.processes import exit_with_parent
from tte_registry.errors import TTEError
from tte_registry.evaluation.experiment import resolve_device
from tte_registry.evaluation.results import RESULT
from tte_registry.evaluation.run import run
from tte_registry.evaluation.settings import Resources, Settings

ERROR_LOG = "error.txt"
_THREADS_PER_CPU_RUN = 4


@dataclass(frozen=True)
class Task:
    settings: Settings
    out: Path

    def execute(self, resources: Resources) -> None:
        """Leave a result in the folder, or else a log whose first line is the cause."""
        try:
            run(self.settings, self.out, resources)
        except Exception as error:
            cause = str(error) if isinstance(error, TTEError) else repr(error)
            self.out.mkdir(parents=True, exist_ok=True)
            log = f"{cause}\n\n{traceback.format_exc()}"
            (self.out / ERROR_LOG).write_text(log, encoding="utf-8", errors="backslashreplace")

    def forget_error(self) -> None:
        (self.out / ERROR_LOG).unlink(missing_ok=True)

    def error(self, otherwise: str) -> str | None:
        """Why there is no result; `otherwise` stands in when the run could leave no log."""
        if (self.out / RESULT).exists():
            return None
        if (self.out / ERROR_LOG).exists():
            return (self.out / ERROR_LOG).read_text(encoding="utf-8").partition("\n")[0]
        return otherwise


#: Runs tasks, and yields each as it ends with the cause of its failure, if any.
Executor = Callable[[Sequence[Task]], Iterator[tuple[Task, str | None]]]


@dataclass(frozen=True)
class LocalProcesses:
    """A fresh process for each run, so that a crash or a leak ends with it."""

    resources: Resources
    #: Runs at a time. None is one per GPU, or one per four cores.
    jobs: int | None = None

    def __call__(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, str | None]]:
        free = self._slots()
        threads = max(1, torch.get_num_threads() // min(len(free), len(tasks)))
        context = _process_context()
        waiting = list(reversed(tasks))
        running: dict[Any, tuple[BaseProcess, Task, Resources]] = {}
        try:
            while waiting or running:
                while waiting and free:
                    task, slot = waiting.pop(), free.pop()
                    task.forget_error()
                    process = context.Process(target=_work, args=(task, slot, threads))
                    process.start()
                    running[process.sentinel] = process, task, slot
                for sentinel in wait(running):
                    process, task, slot = running.pop(sentinel)
                    process.join()
                    free.append(slot)
                    yield task, task.error(f"the process died with exit code {process.exitcode}")
        finally:
            for process, _, _ in running.values():
                process.terminate()

    def _slots(self) -> list[Resources]:
        device = resolve_device(self.resources.device)
        if device.type == "cuda" and device.index is None:
            devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        else:
            devices = [str(device)]
        on_cpu = max(1, torch.get_num_threads() // _THREADS_PER_CPU_RUN)
        count = self.jobs or (on_cpu if device.type == "cpu" else len(devices))
        return [replace(self.resources, device=devices[i % len(devices)]) for i in range(count)]


def _process_context() -> Any:
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    # A fork server imports torch once for all runs, and has never touched a GPU.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    return context


def _work(task: Task, resources: Resources, threads: int) -> None:
    exit_with_parent()
    torch.set_num_threads(threads)
    try:
        task.execute(resources)
    except KeyboardInterrupt:  # The parent has it too, and says so once.
        sys.exit(130)


@dataclass(frozen=True)
class RayCluster:
    """One Ray task for each run. Every node must see the data and the results' folder."""

    resources: Resources

    def __call__(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, str | None]]:
        try:
            import ray
        except ImportError as error:
            raise TTEError("--ray needs Ray: install the 'ray' extra") from error
        if not ray.is_initialized():
            try:
                ray.init(logging_level=logging.WARNING)  # RAY_ADDRESS names the cluster
            except ConnectionError as error:
                raise TTEError(f"cannot reach the Ray cluster: {error}") from error
        device = self.resources.device
        on_gpus = "GPU" in ray.cluster_resources() if device is None else device != "cpu"
        # A task must fit on the smallest node. On a GPU, the CPU only launches and decodes.
        cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes()]
        threads = 1 if on_gpus else min([_THREADS_PER_CPU_RUN, *filter(None, cores)])
        # Ray retries a task whose worker died, and the retry continues from the checkpoint.
        remote = ray.remote(num_cpus=threads, num_gpus=int(on_gpus))(_work_on_ray)
        running = {}
        for task in tasks:
            task.forget_error()
            running[remote.remote(task, self.resources, threads)] = task
        while running:
            [ended], _ = ray.wait(list(running))
            task = running.pop(ended)
            try:
                ray.get(ended)
                cause = f"the worker wrote nothing to {task.out}: do all nodes share that folder?"
            except ray.exceptions.RayError as error:
                cause = f"Ray gave up on it: {type(error).__name__}"
            yield task, task.error(cause)


def _work_on_ray(task: Task, resources: Resources, threads: int) -> None:
    torch.set_num_threads(threads)
    task.execute(resources)
