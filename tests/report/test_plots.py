import base64
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from pysbm import plots
from pysbm.errors import FitError
from pysbm.models import con, forest, himmeli, rothc
from pysbm.plots.diagram import diagram_height
from pysbm.plots.series import distinct_uncertainties
from pysbm.plots.style import WIDTH, literal, typeset
from pysbm.report.parts import Grid, picture, readable, spread_over
from pysbm.report.predictions import together


@pytest.fixture
def ax():
    return Figure().add_subplot()


def fitted_rows(site="a", times=(1.0, 2.0, 3.0)):
    value = np.arange(len(times), dtype=float)
    rows = pd.DataFrame({"site": site, "series": "", "variable": "soc", "unit": "g m^-2"}, value)
    rows = rows.assign(time=times, end=np.nan, top_cm=np.nan, bottom_cm=np.nan, sd=np.nan)
    bands = {"lower": -1, "expected_lower": 0, "median": 0.5, "expected_upper": 1, "upper": 2}
    return rows.assign(value=value, **{name: value + shift for name, shift in bands.items()})


def draws(posterior, prior=None):
    groups = {"posterior": posterior} | ({} if prior is None else {"prior": prior})
    dims = ("chain", "draw", "site")
    return xr.DataTree.from_dict(
        {name: xr.Dataset({"k": (dims[: k.ndim], k)}) for name, k in groups.items()}
    )


def test_a_fit_shows_its_curve_and_points_in_readable_units(ax):
    plots.fitted(fitted_rows(times=[0.0, 43830.0, 87660.0]), time_unit="hour", ax=ax)
    curve, points = (line.get_xydata() for line in ax.lines)
    np.testing.assert_allclose(curve, [[0, 0.5], [5, 1.5], [10, 2.5]], rtol=1e-3)
    assert points[:, 1].tolist() == [0, 1, 2]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("time (years)", "soc (g m⁻²)")


def test_the_curve_does_not_bridge_a_missing_season(ax):
    plots.fitted(fitted_rows(times=np.r_[0.0:100, 300:400]), ax=ax)
    x, y = ax.lines[0].get_data()
    assert list(x[np.isnan(y)]) == [199.5]


def test_one_of_several_sites_must_be_chosen(ax):
    rows = pd.concat([fitted_rows("north"), fitted_rows("south")])
    with pytest.raises(FitError, match="Choose one site"):
        plots.fitted(rows, ax=ax)
    with pytest.raises(FitError, match="Did you mean 'south'"):
        plots.fitted(rows, site="suoth", ax=ax)
    assert plots.fitted(rows, site="south", ax=ax).get_title("left") == "south"


def test_markup_and_dollars_in_a_label_are_drawn_as_they_are():
    site = "<b>x</b> $\\frac$ 森"
    source = picture("", plots.fitted, fitted_rows(site)).source
    svg = ElementTree.fromstring(base64.b64decode(source.partition(",")[2]))
    assert site in [element.text for element in svg.iter()]


def test_a_posterior_is_drawn_where_it_lies_within_its_prior(ax):
    rng = np.random.default_rng(0)
    fit = draws(rng.normal(0.75, 0.1, (4, 4000)), rng.uniform(0, 1.2, (1, 4000)))
    plots.prior_posterior(fit, ax=ax)
    outline = ax.collections[-1].get_paths()[-1].vertices
    assert outline[outline[:, 1].argmin(), 0] == pytest.approx(0.75 / 1.2, abs=0.03)


def test_ranks_are_level_only_for_chains_that_agree():
    values = np.random.default_rng(0).normal(size=(4, 2000))

    def roughness(values):
        lines = plots.ranks(draws(values), ax=Figure().add_subplot()).collections[0].get_segments()
        return max(np.ptp(line[:, 1]) for line in lines)

    assert roughness(values) < 0.25 < 0.7 < roughness(values + np.array([[2], [0], [0], [0]]))


def test_many_sites_are_drawn_in_the_order_of_their_medians(ax):
    medians = np.random.default_rng(0).normal(size=1000)
    plots.varying(draws(np.broadcast_to(medians, (2, 5, 1000))), "k", ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), np.sort(medians))


def test_the_diagram_has_an_arrow_for_each_path_of_the_definition(ax):
    plots.flow_diagram(con, ax=ax)
    arrows = [patch for patch in ax.patches if isinstance(patch, FancyArrowPatch)]
    assert len(arrows) == 2 + 5 + 3  # inputs, transfers, respiration
    assert {text.get_text() for text in ax.texts} == {"S", "D", "M", "input", "respiration"}


def test_a_sweep_line_holds_the_other_swept_value_still(ax):
    table = pd.DataFrame({"model": "m", "S0": [100, 50, 100], "M0": [2, 2, 8], "elpd": [2, 1, 3]})
    plots.sweep(table, "S0", "elpd", ax=ax)
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[50, 1], [100, 2]]]


def test_a_kind_of_uncertainty_that_adds_nothing_is_left_out():
    rows = pd.DataFrame({"uncertainty": ["parameters", "sites", "residual"], "lower": [1, 1, 0]})
    assert distinct_uncertainties(rows.assign(upper=2)) == ["parameters", "residual"]


def test_long_tables_and_lists_are_cut_for_the_page():
    grid = Grid.of(pd.DataFrame({"site": "", "name": "a", "x": range(1000)}), labels=2, most=3)
    assert (grid.headers, grid.labels, len(grid.rows), grid.omitted) == (["name", "x"], 1, 3, 997)
    assert spread_over(range(101), 3) == [0, 50, 100]
    assert [*map(readable, [1.0, -0.012345, 99.99, 12345.6])] == [
        "1.00",
        "−0.0123",
        "100",
        "12,346",
    ]


def test_numbered_series_run_in_order_from_blue_to_orange_under_a_title(ax):
    rows = pd.concat([fitted_rows().assign(series=name) for name in ("25", "5", "35")])
    legend = plots.fitted(rows, ax=ax).get_legend()
    assert legend.get_title().get_text() == "series"
    assert [text.get_text() for text in legend.get_texts()] == ["5", "25", "35"]
    reds = [to_rgb(line.get_color())[0] for line in legend.legend_handles]
    assert reds[0] < reds[1] < reds[2]


@pytest.mark.parametrize(("lowest", "scale"), [(0.01, "log"), (50, "linear"), (0, "linear")])
def test_log_axes_are_for_positive_values_of_different_sizes(ax, lowest, scale):
    values = [lowest, 60, 100]
    plots.observed_predicted(fitted_rows().assign(value=values, median=values), log=True, ax=ax)
    assert (ax.get_xscale(), ax.get_yscale()) == (scale, scale)


def predicted_rows(**labels):
    rows = pd.DataFrame({"time": [0.0, 10.0], "median": labels.pop("median")})
    rows = rows.assign(site="", series="", variable="soc", unit="", uncertainty="parameters")
    return rows.assign(lower=rows["median"] - 1, upper=rows["median"] + 1, **labels)


@pytest.mark.parametrize("kind", ["model", "scenario", "depth"])
def test_each_model_scenario_or_depth_of_a_prediction_has_its_own_curve(ax, kind):
    parts = [predicted_rows(median=[5, end], **{kind: name}) for name, end in (("a", 3), ("b", 9))]
    plots.prediction(pd.concat(parts), ax=ax)
    assert [line.get_ydata().tolist() for line in ax.lines] == [[5, 3], [5, 9]]
    assert ax.get_legend().get_title().get_text() == kind


def test_the_models_projections_are_drawn_and_tabulated_together():
    parts = [predicted_rows(median=[5, end], model=name) for name, end in (("a", 3), ("b", 9))]
    block = together(pd.concat(parts, ignore_index=True), "year")
    assert len(block.pictures) == 1
    assert [row[1:4] for row in block.grid.rows] == [["a", "10", "3"], ["b", "10", "9"]]


def test_a_steady_state_has_no_time_but_is_tabulated():
    rows = predicted_rows(median=[5, 3], site=["a", "b"], time=0.0)
    grid = together(rows, "year").grid
    assert [row[:3] for row in grid.rows] == [["soc", "a", "5"], ["soc", "b", "3"]]
    assert grid.common == [0]


def test_the_fits_of_several_models_are_not_averaged_into_one_curve(ax):
    with pytest.raises(FitError, match="several models"):
        plots.fitted(pd.concat(fitted_rows().assign(model=name) for name in "ab"), ax=ax)


def test_fits_of_the_same_observations_share_a_scale():
    rows = fitted_rows().assign(value=[0.0, 5, 10])
    fits = (rows.assign(lower=0, expected_upper=9, upper=top) for top in (11, 13))
    assert len({plots.fitted(fit, ax=Figure().add_subplot()).get_ylim() for fit in fits}) == 1


@pytest.mark.parametrize("model", [rothc, himmeli, forest], ids=lambda model: model.name)
def test_a_diagram_has_every_pool_and_no_label_runs_off_it(model):
    figure = Figure(figsize=(WIDTH, diagram_height(model)))
    texts = plots.flow_diagram(model, ax=figure.add_axes((0, 0, 1, 1))).texts
    pools = {name for name, pool in model.system.pools.items() if pool.substance}
    assert pools <= {text.get_text() for text in texts}
    figure.draw_without_rendering()
    assert all(figure.bbox.count_contains(t.get_window_extent().corners()) == 4 for t in texts)


@pytest.mark.parametrize(
    ("unit", "shown"),
    [
        ("umol CO2 m-2 s-1", "µmol CO2 m⁻² s⁻¹"),
        ("kg N2O-N ha^-1", "kg N2O-N ha⁻¹"),
        ("J mol-1 K-1", "J mol⁻¹ K⁻¹"),
        ("m3/m3", "m³/m³"),
        ("m^1.5", "m^1.5"),
        ("1e-3 g", "1e-3 g"),
    ],
)
def test_powers_are_raised_and_formulas_left(unit, shown):
    assert typeset(unit) == shown


def test_names_that_differ_at_the_end_stay_apart_when_shortened():
    assert [literal(f"Rothamsted plot {n}", 10) for n in (1, 2)] == ["Rotha…ot 1", "Rotha…ot 2"]
