"""The excess error by model family, and what a budget buys, on a synthetic population."""

import common
import jax
import numpy as np

import sgdjax as sj

TRUTH = 1 / np.arange(1, 21)
VARIANCES = np.geomspace(1, 0.1, len(TRUTH))
EXAMPLES = 200


def main():
    options = common.parser(__doc__).parse_args()
    widths, sizes = (
        ((2, 20), (300,)) if options.quick else ((1, 2, 4, 8, 14, 20), (100, 1000, 10_000))
    )
    families = {
        width: sj.learning.GaussianLeastSquares(TRUTH, covariance=VARIANCES, width=width)
        for width in widths
    }
    shared = {"key": jax.random.key(0), "progress": False}
    split = sj.learning.decomposition(
        families, sj.GD(0.5), steps=1000, examples=EXAMPLES, tolerances=1e-4, seeds=256, **shared
    )
    rows = []
    for at, width in enumerate(widths):
        # What the family cannot see acts as more noise.
        unseen = TRUTH[width:] ** 2 @ VARIANCES[width:]
        predicted = (1 + unseen) * width / (EXAMPLES - width - 1) / 2
        means = [split.mean(name)[at].item() for name in ("approximation", "estimation", "excess")]
        rows.append([width, *means[:2], predicted, means[2]])
    columns = ["features", "approximation", "estimation", "its closed form", "excess"]
    common.print_table(f"Excess error with {EXAMPLES} examples (synthetic)", columns, rows)

    budgets = np.geomspace(100, 10 * sizes[-1], 10).round()
    choices = sj.learning.tradeoff(
        families[20], examples=sizes, budgets=budgets, seeds=16, **shared
    )
    table = choices.table()
    common.print_table(f"{table.title} (synthetic)", table.columns, table.rows)
    print("", *table.notes, sep="\n")

    figure, axes = common.panels(1, 2)
    figure.set_size_inches(12.5, 5)
    sj.plot.decomposition(split, axes[0]).set_xlabel("features in the family")
    sj.plot.tradeoff(choices, axes[1]).set_title(f"{len(TRUTH)} features")
    figure.suptitle("Least squares on a synthetic Gaussian population")
    common.save(figure, options, "scale")


if __name__ == "__main__":
    main()
