"""Tests that the plots draw the right numbers, stay legible, and say why they cannot be drawn."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from named_runs import AWKWARD, LAYOUTS, random_inputs, random_run, run_on, without_counts

import sparsecal
from sparsecal import InputError, plots
from sparsecal._report.tables import grid_cells


@pytest.fixture
def ax():
    return Figure((6, 3.8), layout="constrained").subplots()


def texts(artists):
    return [artist.get_text().strip() for artist in artists]


def legend(ax):
    return texts(ax.get_legend().get_texts())


def cells(ax):
    """Return the values of a layer map [rows, columns], with NaN for a blank cell."""
    return ax.images[0].get_array().filled(np.nan)


def test_plots_are_reachable_from_a_bare_import_and_load_matplotlib_late():
    code = """
import sys, sparsecal, torch
sys.modules["matplotlib"] = None
assert dir(sparsecal.plots) == sparsecal.plots.__all__ and len(sparsecal.plots.__all__) == 7
result = sparsecal.calibrate(torch.nn.Sequential(torch.nn.Linear(4, 4)), [torch.randn(9, 4)])
assert "Sequential" in result._repr_html_()
sparsecal.plots.layer_map(result)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.strip().endswith("install sparsecal with its [plots] extra")


@pytest.mark.parametrize(
    ("names", "blocks", "kinds"),
    [
        (["h.0.attn", "h.0.mlp.0", "h.0.mlp.2", "h.1.attn", "h.1.mlp.0", "h.1.mlp.2"], 2, 3),
        ([f"gpt2.h.{b}.{k}" for b in range(4) for k in ("w1", "w2")], 4, 2),
        ([f"block{b}.fc{i}" for b in range(12) for i in (1, 2)], 12, 2),
        ([f"stage.{s}.blocks.{b}.{k}" for s in "01" for b in range(9) for k in "qkv"], 18, 3),
        (LAYOUTS["experts"], 3, 2),
        (LAYOUTS["two stacks"], 12, 2),
        (LAYOUTS["chain"], 500, 1),
    ],
)
def test_the_pattern_in_names_is_found(names, blocks, kinds):
    axes = zip(*grid_cells(names).values(), strict=True)
    assert [len(set(axis)) for axis in axes] == [blocks, kinds]


@pytest.mark.filterwarnings("ignore:Glyph", "error:constrained_layout")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_labels_fit_and_do_not_overlap(layout):
    result = random_run(LAYOUTS[layout])
    for draw in (plots.layer_map, plots.drift, lambda r, ax: plots.compare(r, r, ax=ax)):
        figure = Figure((6, 3.8), layout="constrained")
        ax = figure.subplots()
        assert draw(result, ax=ax) is ax
        figure.draw_without_rendering()
        assert ax.get_position().width > 0.4
        assert ax.get_position().height > 0.4
        for labels in (ax.get_xticklabels(), ax.get_yticklabels()) if ax.images else ():
            boxes = [label.get_window_extent() for label in labels if label.get_text()]
            assert all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.parametrize("layout", ["two", "blocks", "chain", "patternless", "two stacks"])
def test_the_map_holds_every_layer_once(layout, ax):
    inputs = random_inputs(LAYOUTS[layout], rows=4)
    drawn = cells(plots.layer_map(run_on(inputs), "max", ax=ax))
    in_model_order = drawn if layout in ("chain", "patternless") else drawn.T
    expected = [x.abs().max().item() for x in inputs.values()]
    assert in_model_order[~np.isnan(in_model_order)].tolist() == expected


def test_the_map_shows_the_worst_expert_and_leaves_unobserved_layers_blank(ax):
    names = LAYOUTS["experts"]
    inputs = {name: torch.ones(4, 8) for name in names if not name.startswith("layers.2")}
    inputs["layers.1.experts.5.d"][0, 0] = 900
    plots.layer_map(run_on(inputs, names=names), "outliers", ax=ax)
    np.testing.assert_array_equal(cells(ax), [[1, 1, np.nan], [1, 900, np.nan]])
    assert texts(ax.get_yticklabels()) == ["experts.*.u", "experts.*.d"]


@pytest.mark.parametrize("seed", range(5))
def test_distribution_and_tradeoff_agree_with_the_raw_values(seed, ax):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(2000, 8, generator=generator) ** (1 + seed) * 10.0 ** (4 * seed - 8)
    x = x.where(torch.rand(x.shape, generator=generator) > 0.1 * seed, 0).bfloat16().float()
    result, values = run_on({"fc": x}, sparsity=0.6), x.abs().double().numpy().ravel()
    threshold = np.sort(values)[-6400]

    masked, kept = (bars.get_data() for bars in plots.distribution(result, "fc", ax=ax).patches)
    assert [line.get_xdata()[0] for line in ax.lines[-2:]] == [threshold, values.max()]
    assert kept.values.sum() == pytest.approx((values >= threshold).mean())
    assert masked.values.sum() == pytest.approx(
        ((values > 0) & (values < threshold)).mean(), abs=0.002
    )

    sparsity, energy, _ = plots.tradeoff(result, "fc", ax=Figure().subplots()).lines
    zeroed = values < sparsity.get_xdata()[:, None]
    np.testing.assert_allclose(sparsity.get_ydata(), zeroed.mean(1))
    np.testing.assert_allclose(energy.get_ydata(), zeroed @ values**2 / (values**2).sum())


def test_the_model_wide_tradeoff_is_weighted_by_weight_count(ax):
    mostly_zero = torch.arange(800.0).reshape(100, 8).sub(719).relu()
    result = run_on({"one_output": mostly_zero, "two_outputs": torch.arange(200.0).reshape(25, 8)})
    assert legend(plots.tradeoff(result, ax=ax))[0] == f"sparsity: {(0.9 + 2 * 0.5) / 3:.1%}"


def test_drift_shows_the_running_value_and_each_interval(ax):
    steps = [{"a": torch.full((4, 8), scale), "b": torch.ones(4, 8)} for scale in (1.0, 8.0, 2.0)]
    line, marks = plots.drift(run_on(*steps), "max", layers="a", ax=ax).lines
    assert line.get_xydata().tolist() == [[1, 1], [2, 8], [3, 8]]
    assert marks.get_ydata().tolist() == [1, 8, 2]
    assert legend(ax) == ["a"]


def test_kinds_that_share_an_input_share_a_line(ax):
    inputs = random_inputs([f"h.{block}.{kind}" for block in range(4) for kind in "qko"])
    inputs |= {f"h.{block}.k": inputs[f"h.{block}.q"] for block in range(4)}
    assert legend(plots.drift(run_on(inputs), ax=ax)) == ["q\n k", "o"]


def test_quality_draws_each_allocation_and_counts_broken_scores(ax):
    sweep = pd.DataFrame(
        {
            "allocate": ["uniform", "sensitivity"] * 2,
            "sparsity": [0.7, 0.69, 0.5, 0.49],
            "perplexity": [None, 90.0, 40.0, 30.0],
            "dense_perplexity": 22.0,
        }
    )
    allocated, uniform, dense, _ = plots.quality(sweep, ax=ax).lines
    assert allocated.get_xydata().tolist() == [[0.49, 30], [0.69, 90]]
    assert uniform.get_xydata().tolist() == [[0.5, 40]]
    assert dense.get_ydata()[0] == 22
    assert legend(ax)[-1] == "not finite: 1 of 4"


def test_quality_takes_the_sweep_of_a_model_that_has_no_perplexity(ax):
    torch.manual_seed(0)
    model, batches = torch.nn.Sequential(torch.nn.Linear(8, 8)), [torch.randn(300, 8)]
    sweep = sparsecal.sweep(model, sparsecal.calibrate(model, batches), batches, [0.2, 0.6])
    (line,) = plots.quality(sweep, ax=ax).lines
    assert line.get_ydata().tolist() == sweep["output_error"].tolist()


def test_compare_draws_ratios_and_counts_the_layers_that_have_none(ax):
    first = without_counts({"a": 1.0, "b": 2.0, "both_zero": 0.0, "c": 0.0, "d": 1.0}, {})
    second = without_counts({"b": 0.5, "a": 3.0, "both_zero": 0.0, "c": 1.0, "e": 1.0}, {})
    plots.compare(first, second, labels=("prose", "code"), ax=ax)
    assert [line.get_xydata().tolist() for line in ax.lines[1:]] == [
        [[0, 3]],
        [[1, 0.25]],
        [[2, 1]],
    ]
    assert ax.get_title() == "code / prose"
    assert ax.get_xlabel().endswith("(3 have no ratio)\nfarthest from 1: b, 0.25")


@pytest.mark.filterwarnings("ignore:Glyph")
def test_names_are_drawn_as_text(ax):
    result = random_run(AWKWARD)
    assert "_hidden" in legend(plots.drift(result, ax=ax))
    for name in AWKWARD:
        figure = plots.distribution(result, name, ax=Figure((3, 2)).subplots()).figure
        # Saving raises an error if the name is read as TeX.
        figure.savefig(io.BytesIO(), format="svg")


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda r: plots.distribution(r, "fc_1"), "did you mean 'fc1'"),
        (lambda r: plots.distribution(r, "unused"), "it saw no input"),
        (lambda r: plots.tradeoff(r, "zeros"), "every input was zero"),
        (lambda r: plots.tradeoff(r.with_sparsity(0)), "no threshold is above zero"),
        (lambda r: plots.layer_map(r, "median"), "value must be one of threshold"),
        (lambda r: plots.drift(r, layers="*.q"), "no layer matches"),
        (lambda r: plots.drift(r.merge(r)), "no history"),
        (plots.quality, "holds no sweep"),
        (lambda r: plots.quality(r.to_frame()), "no scores"),
        (lambda r: plots.compare(r, without_counts({"other": 1.0}, {})), "share no layer"),
    ],
)
def test_what_cannot_be_drawn_says_why(draw, message):
    inputs = {"fc1": torch.ones(4, 8), "zeros": torch.zeros(4, 8)}
    with pytest.raises(InputError, match=message):
        draw(run_on(inputs, names=[*inputs, "unused"]))


def test_a_result_without_counts_has_a_map_but_no_distribution(ax):
    result = without_counts({"a": 0.5, "b": 0.25}, {"a": 4.0, "b": 8.0})
    assert cells(plots.layer_map(result, "outliers", ax=ax)).tolist() == [[8], [32]]
    for draw in (plots.distribution, plots.tradeoff):
        with pytest.raises(InputError, match="not the counts"):
            draw(result, "a")
    with pytest.raises(InputError, match="not the counts"):
        plots.layer_map(result, "sparsity")
