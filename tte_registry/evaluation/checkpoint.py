"""A run's unfinished state, from which it continues as if it had never stopped."""

import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter

import tte_registry as tte
from tte_registry.atomic import replacing
from tte_registry.evaluation.results import (
    PREDICTIONS,
    RESULT,
    Tally,
    open_text,
    read_json,
    write_json,
)


class Checkpoint:
    """Three files that must agree: the adapter's state, the predictions so far, and the tally.

    The tally is written last and atomically. It names the adapter's file and the length of the
    predictions, so a kill at any moment leaves the previous checkpoint whole.
    """

    def __init__(self, out: Path, fingerprint: str) -> None:
        self._folder = out / f".unfinished-{fingerprint}"
        self._tally = self._folder / "tally.json"
        self._predictions = self._folder / PREDICTIONS

    def resume(self, adapter: tte.Adapter) -> tuple[Tally, IO[str]]:
        """Restore the adapter. Returns the tally, and the predictions' file to append to."""
        if not (self._tally.exists() and self._predictions.exists()):
            self._folder.mkdir(exist_ok=True)
            self._tally.unlink(missing_ok=True)
            return Tally(), open_text(self._predictions)
        saved = read_json(self._tally)
        adapter.load(self._folder / saved["adapter"])
        os.truncate(self._predictions, saved["predictions_bytes"])
        return TypeAdapter(Tally).validate_python(saved["tally"]), open_text(self._predictions, "a")

    def save(self, adapter: tte.Adapter, tally: Tally, predictions: IO[str]) -> None:
        predictions.flush()
        os.fsync(predictions.fileno())
        state = self._folder / f"adapter-{tally.position}-{tally.offset}.safetensors"
        adapter.save(state)
        size = self._predictions.stat().st_size
        write_json(
            self._tally, {"adapter": state.name, "predictions_bytes": size, "tally": asdict(tally)}
        )
        for old in self._folder.glob("adapter-*.safetensors"):
            if old != state:
                old.unlink()

    def finish(self, result: dict[str, Any]) -> None:
        """Publish the predictions and then the result, whose presence marks a finished run."""
        out = self._folder.parent
        (out / RESULT).unlink(missing_ok=True)  # An old result must not sit beside new rows.
        with replacing(out / PREDICTIONS) as draft:
            shutil.copyfile(self._predictions, draft)
        write_json(out / RESULT, result)
        shutil.rmtree(self._folder)
