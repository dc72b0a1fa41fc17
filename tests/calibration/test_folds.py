"""What is held out, and the unit in which a row is written, must not change a posterior."""

import numpy as np
import pandas as pd
import pytest

import pysbm
from pysbm.calibration import recipe_of
from pysbm.calibration.draws import evaluate_draws
from tests.calibration.helpers import K, decay, likelihood_terms, table, unfitted

TIMES = np.arange(1.0, 7)
VALUES = np.array([2.1, 1.7, 1.9, 1.2, 1.4, 1.0])
SIZES = ("sigma", "sigma_replicate", "root_respiration")


def efflux(values, times=TIMES):
    rows = pd.concat([table(times, values + n / 9, "respiration", replicate=n) for n in (0, 1)])
    data = pysbm.Data(rows, streams={"respiration": {"efflux": "total"}})
    return decay()(data, initial={"C": 10}, errors={"replicate_effects": "offset"})


def without_the_last(model):
    recipe = recipe_of(model)
    return recipe.replace(held_out=recipe.observations.query("time == 6").index).build()


def test_a_fold_has_the_default_priors_of_its_kept_rows_alone():
    fold, alone = without_the_last(efflux(np.r_[VALUES[:5], 80])), efflux(VALUES[:5], TIMES[:5])
    values = dict.fromkeys(SIZES, np.array([0.2, 0.9, 3.0]))
    densities, draws = [], []
    for model in (fold, alone):
        prior = recipe_of(model).plan.parameters.prior
        point = model.value_vars[0]
        [logp] = model.logp(model["unconstrained"], sum=False)
        [logp] = evaluate_draws([logp], {point: prior.points_of(values)})
        stretch = np.diff(prior.points_of({name: np.array([1, np.e]) for name in SIZES}), axis=0)
        densities.append(logp + np.log(stretch).sum())
        draws.append(pysbm.prior_predictive(model, 5, random_seed=1)["prior"].dataset[list(SIZES)])
    np.testing.assert_allclose(*densities)
    np.testing.assert_allclose(*(found.to_dataarray() for found in draws))


def test_the_relative_error_of_a_held_out_row_does_not_know_its_value():
    data = pysbm.Data(table(TIMES, np.r_[VALUES[:5], 500]))
    model = decay()(data, priors={"k": K}, initial={"C": 10}, errors={"relative": 0.1})
    fit = unfitted(without_the_last(model), draws=1000)
    ratios = (fit["posterior_predictive"]["y"] / fit["posterior"]["expected"]).values[0, :, -1]
    assert ratios.std() == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize(
    "errors",
    [{}, {"relative": 0.1, "floor": 0.5}, {"seasonal": True, "replicate_effects": "offset"}],
)
def test_rows_in_another_unit_have_the_same_errors(errors):
    def calibrated(unit, factor):
        rows = [
            table(TIMES, VALUES, site="a", unit="mg C/g"),
            table(TIMES, 3 * VALUES * factor, site="b", unit=unit),
        ]
        data = pysbm.Data(pd.concat(rows))
        return decay("mg C/g")(data, priors={"k": K}, initial={"C": 3}, errors=errors)

    same, mixed = calibrated("mg C/g", 1), calibrated("g C/g", 1e-3)
    jacobian = np.repeat([0, np.log(1e3)], 6)
    np.testing.assert_allclose(likelihood_terms(mixed) - jacobian, likelihood_terms(same))
    predictions = (pysbm.predict(unfitted(m, 5), random_seed=1)["C"] for m in (same, mixed))
    np.testing.assert_allclose(*predictions)
