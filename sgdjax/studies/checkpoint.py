"""A checkpoint: the study so far, saved with the state that carries it on."""

import secrets
import time

import numpy as np

from ..base.errors import named
from ..core.metrics import Metrics
from ..engines.base import Engine
from ..engines.records import Records
from ..storage.archive import Checksums, Overtaken, PathLike, Unusable, reading, writable_path
from ..storage.fingerprints import differences, metrics_fingerprint, versions
from .identity import retraces
from .saving import unpacked
from .setup import Setup, study_settings
from .study import Study

_INTERVAL_SECONDS = 3.0
# A large state is written less often, so that writing takes at most this share of the time.
_WRITING_SHARE = 0.1
_MUST_MATCH = ("problem", "method", "key", "seeds", "metrics", "x64", "backend")
_PARTS = ("state", "finite", "probed")


class Checkpoint:
    """Reads the file when it is made, since that decides the backend. Then `resume` an engine."""

    def __init__(self, path: PathLike, setup: Setup, metrics: Metrics, is_default: bool):
        self.given, self.path = path, writable_path("checkpoint", path)
        self.setup, self.steps, self.metrics = setup, setup.steps, metrics
        self.metrics_hash = metrics_fingerprint(setup.problem, setup.method, setup.x0, metrics)
        self.past: Study | None = None
        # The file that this run may replace: the one that it last read or wrote.
        self.known: list[Checksums] = []
        if self.path.exists():
            with reading("checkpoint", path) as archive:
                self.past, extra = unpacked(archive), archive.header.get("checkpoint")
                if extra is None:
                    reason = "is a saved study without the state to go on from"
                    raise self._refusal(reason, "read it with load_study")
                self.parts = [archive.get(extra[part]) for part in _PARTS]
                self.past_metrics, self.pending = extra["metrics"], extra["next_stop"]
                self.known, saved = [archive.checksums], self.past.settings
                # A later release may record more by default.
                is_older = saved["versions"]["sgdjax"] != versions()["sgdjax"]
                if is_default and is_older and set(saved["metrics"]) < set(metrics.names):
                    self.metrics = metrics.only(saved["metrics"])

    def backend(self, asked: str) -> str:
        """A release with more kernels still goes on where the state came from."""
        was_general = self.past is not None and self.past.backend == "general"
        return "general" if asked == "auto" and was_general else asked

    def _refusal(self, reason: str, way_out: str) -> Unusable:
        return Unusable(
            f"{named('checkpoint', repr(str(self.given)))} {reason}. It was left untouched; "
            f"{way_out}, or give another path."
        )

    def _restore(self, past: Study, state: list[np.ndarray]) -> None:
        """Give the engine its state, if that is from the same study."""
        saved, step = past.settings, past.settings["steps"]
        is_foreign = saved["versions"] != self.settings["versions"]
        found = differences(saved, self.settings, _MUST_MATCH, with_program=not is_foreign)
        is_same_metrics = self.past_metrics == self.metrics_hash
        if not (found or is_foreign or is_same_metrics):
            found = ["the code of a metric is not the same"]
        if found:
            raise self._refusal(f"is from other settings: {'; '.join(found)}", "use its settings")
        listed = ", ".join(f"{name} {each}" for name, each in saved["versions"].items())
        way_out = f"resume it with its own code and versions ({listed})"
        if _layout(state) != _layout(self.engine.snapshot()):
            raise self._refusal("holds its state in another engine's layout", way_out)
        self.engine.restore(state, step)
        is_same_code = is_same_metrics and saved["fingerprints"] == self.settings["fingerprints"]
        if not is_same_code and not retraces(
            past, self.engine.outcome()[0], self.setup, self.metrics, step
        ):
            raise self._refusal("holds other paths than this code takes", way_out)

    def _plan(self, past: Study, wanted: np.ndarray, is_default: bool) -> Records:
        """The steps to record, given that those behind the checkpoint cannot be visited again."""
        step, fixed = past.settings["steps"], list(past.recorded)
        free_from = step
        if self.metrics.probed and step > max(fixed, default=0):
            # The probes have been drawn for the interval that ends at `pending`.
            free_from = self.pending
            fixed += [free_from] if free_from < self.steps else []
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

    def resume(self, engine: Engine, wanted: np.ndarray, is_default: bool) -> tuple[Records, int]:
        """Restore the engine, and return the records so far and the step reached."""
        job, past, self.engine = engine.job, self.past, engine
        names = self.metrics.names
        self.settings = study_settings(self.setup, job.key, job.seeds, names, engine.name)
        step = -1 if past is None else past.settings["steps"]
        job.processes.require_same("what the checkpoint holds", step, "put it on a shared disk")
        records = Records(job.seeds, wanted)
        if past is not None:
            state, finite, probed = self.parts
            self._restore(past, state)
            records = self._plan(past, wanted, is_default)
            raw = () if probed is None else np.hsplit(probed, len(self.metrics.probed))
            values = past.values | dict(zip(self.metrics.probed, raw, strict=False))
            for at in range(len(past.recorded)):
                records.add({name: each[:, at] for name, each in values.items()}, finite[:, at])
        self.past, self.parts, self.written = None, [], (step, records.filled)
        self.due = time.monotonic() + _INTERVAL_SECONDS
        return records, max(step, 0)

    @property
    def is_due(self) -> bool:
        processes = self.engine.job.processes
        return bool(processes.largest(processes.is_writer and time.monotonic() >= self.due))

    def write(self, so_far: Study, records: Records, step: int) -> None:
        """Every process calls this, since each hands its seeds to the one that writes."""
        began, done, processes = time.monotonic(), records.filled, self.engine.job.processes
        if (step, done) == self.written:
            return
        archive = so_far._archive(self.settings | {"steps": step})
        raw = [records.values[name][:, :done] for name in self.metrics.probed if done]
        probed = np.hstack(raw) if raw else None
        parts = (self.engine.snapshot(), records.finite[:, :done], probed)
        archive.header["checkpoint"] = {
            "metrics": self.metrics_hash,
            "next_stop": int([*records.at, self.steps][done]),
            **{name: archive.put(name, part) for name, part in zip(_PARTS, parts, strict=True)},
        }
        spare = None
        if processes.is_writer:
            try:
                archive.write(self.path, only=self.known)
            except Overtaken:
                spare = self.path.with_stem(f"{self.path.stem[:50]}-{secrets.token_hex(4)}")
                archive.write(spare)
        # Nobody goes on, and perhaps reads the file, before it is complete.
        if processes.largest(spare is not None):
            raise self._refusal(
                "was written by another study while this one ran",
                f"go on from step {step:,} with {spare or 'the file that process 0 names'}",
            )
        ended, self.known, self.written = time.monotonic(), [archive.checksums], (step, done)
        self.due = ended + max(_INTERVAL_SECONDS, (ended - began) / _WRITING_SHARE)


def _layout(arrays: list[np.ndarray]) -> list[tuple[tuple[int, ...], np.dtype]]:
    return [(array.shape, array.dtype) for array in arrays]
