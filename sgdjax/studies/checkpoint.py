"""A checkpoint: the study so far, saved with the state that carries it on."""

import time
from typing import Any

import numpy as np

from ..base.errors import named
from ..core.metrics import Metrics
from ..engines.base import Engine
from ..engines.records import Records
from ..storage.archive import PathLike, Unusable, reading, writable_path
from ..storage.fingerprints import differences, metrics_fingerprint
from .saving import unpacked
from .setup import Setup, study_settings
from .study import Study

_INTERVAL_SECONDS = 3.0
# A large state is written less often, so that writing takes at most this share of the time.
_WRITING_SHARE = 0.1
_MUST_MATCH = ("problem", "method", "key", "seeds", "metrics", "x64", "backend")
_PARTS = ("state", "finite", "probed")


class Checkpoint:
    def __init__(
        self, path: PathLike, setup: Setup, key: Any, seeds: int, metrics: Metrics, engine: Engine
    ):
        self.given, self.path = path, writable_path("checkpoint", path)
        self.engine, self.steps = engine, setup.steps
        self.settings = study_settings(setup, key, seeds, metrics.names, engine.name)
        self.metrics_hash = metrics_fingerprint(setup.problem, setup.method, setup.x0, metrics)
        self.probed = metrics.probed
        self.due = time.monotonic() + _INTERVAL_SECONDS

    def _refusal(self, reason: str, way_out: str) -> Unusable:
        return Unusable(
            f"{named('checkpoint', repr(str(self.given)))} {reason}. It was left untouched; "
            f"{way_out}, or give another path."
        )

    def _require_same_study(self, saved: dict[str, Any], metrics_hash: str) -> None:
        found = differences(saved, self.settings, _MUST_MATCH)
        if not found and metrics_hash != self.metrics_hash:
            found = ["the code of a metric is not the same"]
        if found:
            way_out = "use its settings"
            if saved["versions"] != self.settings["versions"]:
                listed = ", ".join(f"{name} {each}" for name, each in saved["versions"].items())
                way_out += f" and versions ({listed})"
            raise self._refusal(f"is from other settings: {'; '.join(found)}", way_out)

    def _plan(self, past: Study, pending: int, wanted: np.ndarray, is_default: bool) -> Records:
        """The steps to record, given that those behind the checkpoint cannot be visited again."""
        step, fixed = past.settings["steps"], list(past.recorded)
        free_from = step
        if self.probed and step > max(fixed, default=0):
            # The probes have been drawn for the interval that ends at `pending`.
            free_from = pending
            fixed += [pending] if pending < self.steps else []
        if free_from > self.steps:
            verb = "is bound for" if free_from > step else "has reached"
            raise self._refusal(
                f"{verb} step {free_from:,}, beyond {named('steps', f'{self.steps:,}')}",
                "raise steps, read it with load_study",
            )
        at = np.union1d(fixed, wanted[wanted >= free_from]).astype(np.int64)
        missed = np.setdiff1d(wanted, at)
        if len(missed) and not is_default:
            raise self._refusal(
                f"is at step {step:,} and did not record step {missed[0]:,}, which `at` asks for",
                f"below {free_from:,} ask only for the steps that it recorded",
            )
        return Records(past.seeds, at, shown=at if is_default else wanted)

    def resume(self, wanted: np.ndarray, is_default: bool) -> tuple[Records, int]:
        """Restore the engine, and return the records so far and the step reached."""
        with reading("checkpoint", self.given) as archive:
            past, extra = unpacked(archive), archive.header.get("checkpoint")
            if extra is None:
                raise self._refusal(
                    "is a saved study without the state to go on from", "read it with load_study"
                )
            self._require_same_study(past.settings, extra["metrics"])
            state, finite, probed = (archive.get(extra[part]) for part in _PARTS)
            pending = extra["next_stop"]
        if _layout(state) != _layout(self.engine.snapshot()):
            raise self._refusal(
                "holds its state in the layout of another processor or release",
                "resume it where it was written",
            )
        records = self._plan(past, pending, wanted, is_default)
        raw = () if probed is None else np.hsplit(probed, len(self.probed))
        values = past.values | dict(zip(self.probed, raw, strict=False))
        for column in range(len(past.recorded)):
            records.add({name: each[:, column] for name, each in values.items()}, finite[:, column])
        self.engine.restore(state, past.settings["steps"])
        return records, past.settings["steps"]

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.due

    def write(self, so_far: Study, records: Records, step: int) -> None:
        began, done = time.monotonic(), records.filled
        archive = so_far._archive(self.settings | {"steps": step})
        raw = [records.values[name][:, :done] for name in self.probed if done]
        probed = np.hstack(raw) if raw else None
        parts = (self.engine.snapshot(), records.finite[:, :done], probed)
        archive.header["checkpoint"] = {
            "metrics": self.metrics_hash,
            "next_stop": int([*records.at, self.steps][done]),
            **{name: archive.put(name, part) for name, part in zip(_PARTS, parts, strict=True)},
        }
        archive.write(self.path)
        ended = time.monotonic()
        self.due = ended + max(_INTERVAL_SECONDS, (ended - began) / _WRITING_SHARE)


def _layout(arrays: list[np.ndarray]) -> list[Any]:
    return [(array.shape, array.dtype) for array in arrays]
