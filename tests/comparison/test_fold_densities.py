"""The densities that score a fold, against those of models built without it. Simulated data."""

import numpy as np
import pandas as pd
import pytest

import pysbm
from pysbm.calibration import recipe_of
from pysbm.comparison import compare, score
from pysbm.comparison.calibrated import Calibrated, Given, at_points
from pysbm.comparison.folds import Layout, make_folds
from tests.comparison.unsampled import PRIOR, drawn, two_layers


def given(recipe):
    return Given(recipe.kept, recipe.plan.parameters.prior.constants)


def log_density(recipe, points):
    model = recipe.build()
    return at_points(model, [model.logp()])(points)[0]


def fold_densities(calibrated, unseen, seen):
    return at_points(calibrated.model, calibrated.fold_densities(unseen, seen))(calibrated.points)


@pytest.mark.parametrize(
    "errors",
    [{"autocorrelation": True}, {"autocorrelation": True, "family": "student_t"}, {"arma": [1, 1]}],
)
def test_a_block_is_scored_given_both_sides_at_every_depth_under_any_errors(errors):
    whole = two_layers(errors)
    calibrated, kept = Calibrated.of(drawn(whole)), ~whole.observations["time"].between(5, 7)
    unseen = given(whole)._replace(kept=kept.to_numpy())
    before, after, added = fold_densities(calibrated, unseen, given(whole))
    np.testing.assert_allclose(added[..., ~kept].sum(axis=-1), after - before)


def test_a_fold_is_scored_with_the_priors_and_coefficients_of_its_own_refit():
    whole = two_layers({"arma": [1, 0]}, partial_ar_1=0.8)
    late = whole.observations.query("time > 4").index
    other = whole.replace(fixed={"partial_ar_1": 0.3})
    fold, calibrated = other.replace(held_out=late), Calibrated.of(drawn(whole))
    before, after, added = fold_densities(calibrated, given(fold), given(whole))
    np.testing.assert_allclose(before, log_density(fold, calibrated.points))
    np.testing.assert_allclose(after, log_density(whole, calibrated.points))
    (terms,) = at_points(model := other.build(), model.logp([model["y"]], sum=False))(
        calibrated.points
    )
    np.testing.assert_allclose(added, terms)


@pytest.mark.filterwarnings("ignore::pysbm.diagnostics.FitWarning")
def test_rows_that_a_fit_held_out_are_scored_as_they_stand():
    whole = two_layers({})
    late = whole.observations.query("time > 10").index
    fit = drawn(whole.replace(held_out=late), 50)
    terms = fit["log_likelihood"]["y"].sel(observation=late.to_numpy())
    found = score(fit, max_matches=0, max_refits=0).pointwise.loc[late, "elpd"]
    np.testing.assert_allclose(found, np.log(np.exp(terms).mean(["chain", "draw"])))


@pytest.mark.filterwarnings("ignore::pysbm.diagnostics.FitWarning")
def test_a_second_unit_explains_no_variance():
    soil = pysbm.SoilModel("pool", time_unit="day")
    carbon = soil.pool("C", initial=50, unit="kg/m^2")
    soil.flux(carbon, None, soil.parameter("k", prior=PRIOR) * carbon)
    values = np.array([49.0, 51, 47, 48])
    rows = pd.DataFrame({"time": [1, 2, 3, 4], "variable": "C", "value": values, "sd": 1.0})
    grams = rows.assign(value=1000 * values, sd=1000.0, unit="g/m^2", site="b")
    one, both = (
        compare({"": drawn(recipe_of(soil(pysbm.Data(table))), 30)}, max_matches=0, max_refits=0)
        for table in (rows, pd.concat([rows.assign(unit="kg/m^2", site="a"), grams]))
    )
    assert both["r2"].item() == pytest.approx(one["r2"].item())


def test_a_row_with_no_time_is_fitted_in_every_block():
    times = np.array([np.nan, 1, 2, 3, 4])
    folds, _ = make_folds(Layout(pd.DataFrame(index=list("sabcd")), times, times), "block", 2)
    assert [("".join(f.test), "".join(f.train)) for f in folds] == [("ab", "cds"), ("cd", "abs")]
