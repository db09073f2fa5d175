"""Reading a saved study, and attaching it to what it ran."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ..base.trees import PyTree
from ..core.arguments import MethodLike
from ..core.loop import checked_method
from ..problems.base import Frozen, Problem
from ..storage.archive import Archive, PathLike, reading
from ..storage.fingerprints import differences, state_outline, versions
from .setup import Saved, Setup
from .study import Study


def unpacked(archive: Archive) -> Study:
    header, settings = archive.header, archive.header["settings"]
    key_bits = jnp.array(settings["key"]["data"], jnp.uint32)
    return Study(
        {name: archive.get(outline) for name, outline in header["metrics"]},
        archive.get(header["x"]),
        None,
        archive.get(header["diverged_at"]),
        jax.random.wrap_key_data(key_bits, impl=settings["key"]["impl"]),
        tuple(archive.get(header["steps"]).tolist()),
        settings["backend"],
        None,
        header["resumed_from"],
        Saved(settings, archive.get(header["gradient_counts"])),
    )


def _attached(study: Study, setup: Setup, path: PathLike) -> Study:
    saved, own = study.settings, setup.settings()
    names = ["x64"]
    if saved["versions"] != versions():
        # Another release may trace the same functions to another program, so the descriptions
        # have to tell one loss or sampler from another.
        del own["fingerprints"]["program"]
        names += ["problem", "method"]
    found = differences(saved, own, names)
    if found:
        raise ValueError(
            f"path={str(path)!r} holds a study of {saved.get('method')} on "
            f"{saved.get('problem')}, and {found[0]}; pass the problem, method and x0 that it ran."
        )

    def address(path: Any) -> str:
        return jax.tree_util.keystr(path, simple=True, separator="\0")

    arrays = {address(path): leaf for path, leaf in jax.tree.leaves_with_path(study.x)}

    def filled(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        array = arrays[address(path)]
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.wrap_key_data(array) if is_key else array

    state = state_outline(setup.problem, setup.method, setup.x0)
    parameters, frozen = jax.tree.map_with_path(filled, state.parameters), None
    if isinstance(state.context, Frozen):
        frozen = Frozen(jax.tree.map_with_path(filled, state.context.open()))
    return dataclasses.replace(study, parameters=parameters, frozen=frozen, setup=setup)


def load_study(
    path: PathLike,
    problem: Problem | None = None,
    method: MethodLike | None = None,
    x0: PyTree | None = None,
) -> Study:
    """Read what `study.save` wrote, or a checkpoint as far as it got. No code is run from it.

    The file holds the metrics, x, the diverged seeds and the `.settings`, but not the data. A
    model in x comes back as nested dicts of its arrays. Pass the `problem`, `method` and `x0`
    that the study ran to get the model itself and to use `check`; others are refused.
    """
    with reading("path", path) as archive:
        study = unpacked(archive)
    if problem is None and method is None and x0 is None:
        return study
    if problem is None or method is None:
        raise ValueError("problem and method go together; pass both, or only the path.")
    setup = Setup(problem, checked_method(problem, method), x0, study.settings["steps"])
    return _attached(study, setup, path)
