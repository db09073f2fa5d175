"""Studies as pandas DataFrames."""

from typing import Any

import numpy as np

from ..base.tables import as_text


def long_frame(steps: np.ndarray, diverged_at: np.ndarray, values: dict[str, np.ndarray]) -> Any:
    import pandas as pd

    is_lost = (diverged_at[:, None] >= 0) & (diverged_at[:, None] <= steps)
    columns = {
        "seed": np.repeat(np.arange(len(diverged_at)), len(steps)),
        "step": np.tile(steps, len(diverged_at)),
        "diverged": is_lost.ravel(),
    }
    for name, value in values.items():
        for index in np.ndindex(value.shape[2:]):
            label = as_text(f"{name}{list(index)}" if index else name)
            while label in columns:
                label += "_"
            columns[label] = value[:, :, *index].ravel()
    return pd.DataFrame(columns)


def labelled_frame(labels: list[dict[str, Any]], frames: list[Any]) -> Any:
    """The frames in one, each after columns that say which it is."""
    import pandas as pd

    for label, frame in zip(labels, frames, strict=True):
        for position, (name, value) in enumerate(label.items()):
            name = as_text(name)
            while name in frame:
                name += "_"
            frame.insert(position, name, as_text(value) if isinstance(value, str) else value)
    return pd.concat(frames, ignore_index=True)
