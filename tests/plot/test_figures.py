"""What the plots show, read back from their axes."""

import jax
import numpy as np
import pytest
from matplotlib.colors import same_color
from matplotlib.figure import Figure

import sgdjax as sj

KEY, START = jax.random.key(0), np.array([5.0, 5.0])
HESSIAN = np.array([[1.0, 0.3], [0.3, 0.4]])
BOWL = sj.Quadratic(HESSIAN, noise=1.0)
OPTIONS = {"key": KEY, "steps": 300, "seeds": 512}


def axis(width=7):
    return Figure(figsize=(width, 4.5), layout="constrained").add_subplot()


def legend(ax):
    return [text.get_text().replace("\n", " ") for text in ax.get_legend().get_texts()]


def line(ax, label):
    return next(each for each in ax.lines if each.get_label().startswith(label))


def study(step_size):
    return sj.monte_carlo(BOWL, sj.SGD(step_size), START, **OPTIONS)


@pytest.mark.parametrize("width", [3.4, 10])
def test_three_studies_share_a_short_legend_below_the_data(width):
    ax, steps = axis(width), (0.05, 0.2, 0.5)
    for step_size in steps:
        sj.plot.convergence(study(step_size), ax, bounds="strongly_convex", paths=0)
    names = [f"SGD({step_size})" for step_size in steps]
    assert legend(ax) == [*names, "strongly convex bound", "its noise floor"]
    bounds = [each for each in ax.lines if each.get_label() == "strongly convex bound"]
    colours = [line(ax, name).get_color() for name in names]
    assert [each.get_color() for each in bounds] == colours and len(set(colours)) == 3
    ax.figure.draw_without_rendering()
    box = ax.get_legend().get_window_extent()
    assert 0 <= box.y0 < box.y1 <= ax.xaxis.label.get_window_extent().y0
    assert 0 <= box.x0 < box.x1 <= ax.figure.bbox.x1


def test_line_options_pass_through_and_a_bound_as_report_is_drawn():
    mine = sj.bounds.Bound("gap", lambda k: 30.0, name="$mine$")
    ax = sj.plot.convergence(study(0.2), axis(), report=mine, c="purple", linewidth=5)
    assert line(ax, "mean of").get_linewidth() == 5
    assert same_color(line(ax, r"\$mine\$").get_color(), "purple")


def test_a_comparison_keeps_every_method_in_view_and_in_its_colour():
    methods = {"idle": sj.SGD(1e-6), "ASGD": sj.Averaged(sj.SGD(0.5), 100), "SGD": sj.SGD(0.5)}
    found = sj.compare(BOWL, methods, 100 * START, at=[200], **OPTIONS)
    ax = sj.plot.comparison(found, axis())
    low, high = ax.get_ylim()
    assert all(low < each.mean("gap")[-1] < high for each in found.studies.values())
    del methods["idle"]
    later = sj.plot.comparison(sj.compare(BOWL, methods, START, **OPTIONS), axis())
    alone = sj.plot.convergence(study(0.5), axis(), report=False)
    assert line(ax, "ASGD").get_color() == line(later, "ASGD").get_color()
    assert line(ax, "SGD").get_color() == line(alone, "mean of").get_color()
    assert later.get_xlim()[0] == pytest.approx(3, rel=0.1)


def test_a_sweep_shows_the_exact_floor_and_two_settings_make_a_map():
    steps, curvatures = np.array([0.1, 0.5, 1.0]), np.linalg.eigvalsh(HESSIAN)
    ax = sj.plot.sweep(sj.sweep(BOWL, sj.SGD, START, grid=steps, **OPTIONS), axis())
    floors = np.sum(steps[:, None] / (2 * (2 - steps[:, None] * curvatures)), axis=1)
    np.testing.assert_allclose(line(ax, "exact noise floor").get_ydata(), floors)
    grid = {"step_size": [0.5, 0.1, 9.0], "momentum": [0.1, 0.5]}
    found = sj.sweep(BOWL, sj.SGD, START, grid=grid, **OPTIONS)
    ax = sj.plot.sweep(found, axis())
    np.testing.assert_allclose(ax.images[0].get_array()[:, :2], found.mean()[[1, 0]].T)
    assert line(ax, "diverged").get_xydata().tolist() == [[2, 0], [2, 1]]
    assert line(ax, "best").get_xydata().tolist() == [[0, 0]]


def test_the_ellipse_is_that_of_the_stationary_covariance():
    runs = study(0.5)
    ax = sj.plot.paths(runs, axis(), paths=3)
    precision = HESSIAN @ (2 * np.eye(2) - 0.5 * HESSIAN) / 0.5
    points = line(ax, "exact noise ellipse").get_xydata()
    np.testing.assert_allclose(np.sum(points @ precision * points, axis=1), 4, rtol=1e-6)
    np.testing.assert_allclose([each.get_xydata()[-1] for each in ax.lines[:3]], runs.x[:3], 1e-4)
    with pytest.raises(ValueError, match="3 entries"):
        sj.plot.paths(sj.monte_carlo(sj.Quadratic(np.ones(3), 1), sj.SGD(0.1), key=KEY, steps=1))
