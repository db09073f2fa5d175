"""`monte_carlo`: the host driver that runs many seeds and records them."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..base import hashing
from ..base.precision import is_traced, is_tracing
from ..base.settings import count
from ..base.trees import PyTree, snapshot
from ..core.arguments import MethodLike, MetricsLike, Steps
from ..core.loop import Result, checked_method, checked_start, epoch_length, example_start, run
from ..core.metrics import checked_steps, own_names, renamed_in, resolve_metrics
from ..engines.base import Job
from ..engines.devices import BY_SEED, Devices, Processes, checked_devices, over_seeds, seed_mesh
from ..engines.driver import Driver, require_backend
from ..engines.recording import is_finite, record
from ..engines.records import Records, with_divergence
from ..problems.base import Frozen, Problem
from ..sampling import require_rows_in_range
from ..storage.archive import PathLike
from .checkpoint import Checkpoint
from .setup import Setup
from .study import Study

MAX_SEEDS = 10**7


def _recorded_bytes(job: Job, sizes: list[int], columns: int, is_saved: bool) -> int:
    """For each seed. The finished table copies one metric at a time, and a checkpoint all."""
    numbers = (1 + is_saved) * sum(sizes) + 2 * max(sizes, default=0) + 1
    return 8 * columns * numbers + is_saved * job.state_bytes


def _traced_study(
    setup: Setup,
    key: jax.Array,
    seeds: int,
    at: np.ndarray,
    metrics: MetricsLike,
    devices: tuple[jax.Device, ...] | None,
) -> Study:
    def one(seed: jax.Array) -> Result:
        own = jax.random.fold_in(key, seed)
        problem, method, x0, steps = setup.problem, setup.method, setup.x0, setup.steps
        return run(problem, method, x0, key=own, steps=steps, at=at, metrics=metrics)

    mesh, shares = (None, 1) if devices is None else (seed_mesh(devices), len(devices))
    padded = jnp.arange(-(-seeds // shares) * shares, dtype=jnp.uint32)
    result = over_seeds(jax.vmap(one), mesh, BY_SEED, BY_SEED)(padded)
    result = jax.tree.map(lambda leaf: leaf[:seeds], result)
    finite = (
        jnp.ones((seeds, len(at) + 1), bool).at[:, -1].set(is_finite(jnp, result.state.parameters))
    )
    values, diverged_at = with_divergence(
        jnp, dict(result.values), finite, at, setup.steps, setup.renamed
    )
    frozen = result.state.context if isinstance(result.state.context, Frozen) else None
    kept = None if is_traced((setup.problem, setup.method, setup.x0)) else setup
    return Study(
        values,
        result.state.parameters,
        frozen,
        diverged_at,
        key,
        tuple(at.tolist()),
        "general",
        kept,
    )


class _Running:
    """A study under way."""

    def __init__(
        self,
        setup: Setup,
        job: Job,
        metrics: MetricsLike,
        at: np.ndarray,
        is_default_at: bool,
        backend: str,
        checkpoint: PathLike | None,
    ):
        # The optimum can take long, so what is plainly too large is refused before it is sought.
        job.require_room(job.state_bytes, 8 * len(at))
        chosen = resolve_metrics(job.problem, example_start(setup.x0), metrics)
        kept = (
            None if checkpoint is None else Checkpoint(checkpoint, setup, chosen, metrics is None)
        )
        chosen = kept.metrics if kept else chosen
        recorded = _recorded_bytes(job, job.metric_sizes(chosen), len(at), checkpoint is not None)
        job = dataclasses.replace(
            job, with_probes=bool(chosen.probed), with_states=bool(chosen.stateful)
        )
        self.driver = Driver(job, kept.backend(backend) if kept else backend, recorded)
        self.setup, self.metrics, self.kept, self.engine = setup, chosen, kept, self.driver.engine
        self.records, self.reached = (
            kept.resume(self.engine, at, is_default_at) if kept else (Records(job.seeds, at), 0)
        )

    def _so_far(self, step: int) -> Study:
        engine = self.engine
        parameters, frozen = engine.outcome()
        key_bits, finite = engine.joined([engine.key_bits]), is_finite(np, parameters)
        values, diverged_at, at = self.records.outcome(self.metrics, key_bits, finite, step)
        key, recorded = engine.job.key, tuple(at.tolist())
        return Study(
            values, parameters, frozen, diverged_at, key, recorded, engine.name, self.setup
        )

    def visit(self, step: int) -> None:
        records, kept = self.records, self.kept
        if records.filled < len(records.at) and step == records.at[records.filled]:
            records.add(*record(self.metrics, self.engine, step))
        if kept and (step == self.setup.steps or kept.is_due):
            kept.write(self._so_far(step), records, step)

    def finish(self) -> Study:
        self.records.close()
        return dataclasses.replace(self._so_far(self.setup.steps), resumed_from=self.reached)


def monte_carlo(
    problem: Problem,
    method: MethodLike,
    x0: PyTree | None = None,
    *,
    key: jax.Array,
    steps: int,
    at: Steps | None = None,
    metrics: MetricsLike = None,
    seeds: int = 256,
    backend: str = "auto",
    devices: Devices = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Study:
    """`run` for many seeds: seed i is the path of `run(..., key=jax.random.fold_in(key, i))`.

    Under `jit`, `vmap` or `grad` this is a plain `vmap` of `run`.

    Args:
        x0, key, steps, at, metrics: as for `run`.
        seeds: the number of independent runs.
        backend: "fused" for a compiled kernel, "general" for JAX, or "auto" for the former
            wherever one fits. They give the same paths, up to rounding. On a GPU, "auto"
            picks the kernel only for the cards and versions of JAX that it has run on.
        devices: a list such as `jax.devices()`, or a mesh, over which the seeds are spread; by
            default JAX's default device, which on a CPU is all its cores. If they belong to
            several `jax.distributed` processes, each makes the same call and gets the whole
            study, and only process 0 writes files.
        checkpoint: a file that is written every few seconds and at the end. If it exists, the
            study goes on from it to the identical result, also with more `steps`. A file from
            other settings, or a damaged one, is refused and left as it is.
        progress: show a progress bar once the study has taken a few seconds.

    Returns:
        A `Study`.

    Examples:
        >>> study = sj.monte_carlo(problem, sj.SGD(0.005), key=key, steps=1000)
        >>> study["gap"].shape
        (256, 51)
    """
    options = (key, steps, at, metrics, seeds, backend, devices, progress, checkpoint)
    return studies_side_by_side(problem, [method], x0, *options, shares_cores=False)[0]


def studies_side_by_side(
    problem: Problem,
    methods: Sequence[MethodLike],
    x0: PyTree | None,
    key: jax.Array,
    steps: int,
    at: Steps | None,
    metrics: MetricsLike,
    seeds: int,
    backend: str,
    devices: Devices,
    progress: bool,
    checkpoint: PathLike | None = None,
    shares_cores: bool = True,
) -> list[Study]:
    """`monte_carlo` for methods that record at the same steps. CPU kernels share their calls."""
    checked = [checked_method(problem, method) for method in methods]
    is_default_at = at is None
    steps, at = checked_steps(steps, at, epoch_length(problem, checked[0]))
    for method in checked:
        require_rows_in_range(method.sampler, problem.num_examples)
    seeds = count("seeds", seeds, maximum=MAX_SEEDS)
    require_backend(backend)
    key_bits, devices = hashing.bits_of_key(key), checked_devices(devices)
    # The study keeps these, and the caller may go on to change them.
    x0, key = snapshot((x0, key))
    metrics = list(metrics) if isinstance(metrics, Iterator) else metrics
    names, renamed = own_names(problem, metrics), renamed_in(problem, metrics)
    setups = [
        Setup(problem, each, x0, steps, progress=progress, own_metrics=names, renamed=renamed)
        for each in checked
    ]
    if is_tracing():
        if backend == "fused":
            raise ValueError("backend='fused' cannot run under jit, vmap or grad; use 'auto'.")
        if checkpoint is not None:
            raise ValueError("checkpoint cannot be written under jit, vmap or grad; leave it out.")
        return [_traced_study(setup, key, seeds, at, metrics, devices) for setup in setups]

    processes = Processes.of(devices)
    asked = [*np.asarray(key_bits), steps, seeds, len(at), at.sum(), checkpoint is None]
    processes.require_same(
        "key, steps, at, seeds or checkpoint", asked, "make the same call in each"
    )
    runs = []
    for setup in setups:
        job = Job(
            problem,
            setup.method,
            checked_start(x0),
            key,
            seeds,
            processes,
            shares_cores=shares_cores,
        )
        own = dataclasses.replace(setup, is_writer=processes.is_writer)
        runs.append(_Running(own, job, metrics, at, is_default_at, backend, checkpoint))
    first = runs[0]
    first.driver.engines = [each.engine for each in runs]
    for step in first.driver.pauses([*first.records.at.tolist(), steps], first.reached, progress):
        for each in runs:
            each.visit(step)
    return [each.finish() for each in runs]
