"""What worker processes have in common."""

import multiprocessing
import os
import threading


def exit_with_parent() -> None:
    """End this worker when its parent ends, even by SIGKILL, so that none is left writing."""
    parent = multiprocessing.parent_process()
    assert parent is not None, "only a worker has a parent to watch"

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
