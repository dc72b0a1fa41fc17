from contextlib import nullcontext
from functools import partial

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

from pysbm import calibration, mapping, skill
from pysbm.calibration.density import Density
from pysbm.calibration.draws import evaluate_draws
from pysbm.calibration.points import split
from pysbm.mapping import bayesian_model
from pysbm.mapping.depth import nodes

# Near the posterior median for the carbon of the simulated survey.
POINT = {
    "sd_core": [0.13, 0.1, 0.04],
    "sd_covariates": [0.19, 0.09, 0.02],
    "sd_space": [0.23, 0.1, 0.035],
    "length": 0.16,
    "sigma": 0.05,
    "sigma_trends": [0.35, -0.27, 0.21],
    "links": [0.3, -0.3, -0.1],
}


def test_the_marginal_likelihood_and_weights_are_those_of_the_full_gaussian(survey):
    top, bottom, values = (part[:12].copy() for part in survey.layers["soc"].padded())
    values[0, 1:] = values[3, 2] = np.nan
    features = bayesian_model.Features.of(survey.features, survey.covariates.grid, 5)
    design = features(survey.features, survey.x, survey.y)[:, :12]
    built = bayesian_model.marginal((top, bottom, values), design, features, 100.0)
    draws = {built.model[name]: np.array([value], float) for name, value in POINT.items()}
    found = evaluate_draws([built.model["likelihood"], *built.moments[:2]], draws)

    known = ~np.isnan(values)
    profile, basis = np.nonzero(known)[0], bayesian_model.depth_basis(nodes(top, bottom), 100.0)
    _, basis, residuals = bayesian_model._linearised(
        basis, np.log(np.nan_to_num(values, nan=1)), known
    )
    basis, mixing = basis[known][:, :3], np.array([[1, 0, 0], [0.3, 1, 0], [-0.3, -0.1, 1]])
    terms = bayesian_model.noise_terms(top[known], bottom[known], 100.0)
    noise = bayesian_model.noise_variance(0.05, np.array(POINT["sigma_trends"]), terms)
    spectrum = bayesian_model.spectrum((features.frequencies**2).sum(axis=1), POINT["length"])
    sd = np.hstack(
        [
            np.ones((3, 1)),
            np.outer(POINT["sd_covariates"], np.ones(6)),
            np.outer(POINT["sd_space"], spectrum**0.5),
        ]
    )
    root = np.kron(mixing, np.eye(len(design))) * sd.ravel()
    rows = np.einsum("ok,fo->okf", basis, design[:, profile]).reshape(len(profile), -1)
    own, prior = basis @ mixing * POINT["sd_core"], root @ root.T
    total = rows @ prior @ rows.T + own @ own.T * (profile[:, None] == profile) + np.diag(noise)
    y, gain = residuals[known] + noise / 2, prior @ rows.T @ np.linalg.inv(total)
    assert found[0][0] == pytest.approx(stats.multivariate_normal(cov=total).logpdf(y))
    np.testing.assert_allclose(found[1][0], gain @ y, atol=1e-9)
    np.testing.assert_allclose(found[2][0], prior - gain @ rows @ prior, atol=1e-9)


def test_the_waves_stand_for_a_matern_process(survey):
    features = bayesian_model.Features.of(survey.features, survey.covariates.grid, 900)
    x, y = np.array([500_300.0, 500_360]), np.full(2, 5_499_700.0)
    waves = features(survey.features[:, :2], x, y)[-900:]
    spectrum = bayesian_model.spectrum((features.frequencies**2).sum(axis=1), 0.15)
    distance = 3**0.5 * 60 / (0.15 * 600)
    expected = [1, (1 + distance) * np.exp(-distance)]
    np.testing.assert_allclose((waves[:, 0] * spectrum) @ waves, expected, atol=0.02)


def test_given_its_unknowns_the_model_maps_the_truth(monkeypatch, catchment, covariates, survey):
    posterior = {
        name: (("chain", "draw", f"{name}_dim")[: 2 + np.ndim(value)], [[value]])
        for name, value in POINT.items()
    }
    tree = xr.DataTree.from_dict({"posterior": xr.Dataset(posterior)})
    monkeypatch.setattr(calibration, "fit", lambda model, **options: tree)
    model = mapping.fit(survey, {"workflow": "bayesian"})
    found, truth = mapping.predict(model, workers=1), catchment.totals(survey.depths)
    whole = found.totals.iloc[-1]
    assert whole["total_lower"] < truth.sum() < whole["total_upper"] < 1.08 * truth.sum()
    assert (
        skill.correlation(catchment.topsoil.ravel(), found.dataset["soc"].values[0].ravel()) > 0.8
    )
    new = mapping.Survey(catchment.cores(200, random_seed=5), covariates, survey.depths)
    there = found.dataset.sel(x=xr.DataArray(new.x), y=xr.DataArray(new.y))
    measured = new.measured(survey.depths)["soc"]
    assert 0.82 < skill.coverage(measured, there["soc_lower"], there["soc_upper"]).mean() < 0.97
    tiled = mapping.predict(model, tile=17, workers=1)
    xr.testing.assert_allclose(tiled.dataset, found.dataset, rtol=1e-6)


@pytest.fixture
def uncompiled(monkeypatch):
    """Give samplers the same density and gradient without Numba, which takes a minute over it."""

    def interpreted(density):
        values = density.model.value_vars
        slopes = pt.concatenate([g.ravel() for g in pytensor.grad(density.logp, values)])
        both = pytensor.function(values, [density.logp, slopes], mode="FAST_COMPILE")
        return lambda point: both(*(part[0] for part in split(point[None], density.shapes)))

    monkeypatch.setattr(Density, "_compile", interpreted)
    monkeypatch.setattr(Density, "function", lambda density: nullcontext(density._function))


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.filterwarnings("ignore::pysbm.diagnostics.FitWarning")
def test_sampling_recovers_known_errors_and_the_total(monkeypatch, covariates):
    """Simulated ground whose cores differ only in level, by 20 % in carbon and 10 % in density."""
    rng, count, tops = np.random.default_rng(0), 60, np.arange(0, 60, 10)
    x, y = covariates.grid.centres(*rng.integers(60, size=(2, count)))
    table = pd.DataFrame({"profile": range(count), "x": x, "y": y})
    table = table.merge(pd.DataFrame({"top_cm": tops, "bottom_cm": tops + 10}), how="cross")
    truth = {"soc": (0.2, 0.08), "bulk_density": (0.1, 0.03)}
    means = {"soc": 30 * 4 * -np.diff(np.exp(-np.arange(0, 61, 10) / 40)), "bulk_density": 1.3}
    for name, (core, sigma) in truth.items():
        logs = rng.normal(0, core, (count, 1)) + rng.normal(0, sigma, (count, len(tops)))
        table[name] = (means[name] * np.exp(logs - (core**2 + sigma**2) / 2)).ravel()
    sampling = {"chains": 1, "tune": 20, "draws": 30, "attempts": 1, "starts": 1}
    method = {"workflow": "bayesian", "basis": 4, "sampling": sampling}
    monkeypatch.setattr(calibration, "fit", partial(calibration.fit, precondition=True))
    model = mapping.fit(mapping.Survey(table, covariates, [0, 60]), method, workers=1)
    for name, (core, sigma) in truth.items():
        found = model.fits[name]["posterior"].to_dataset().mean(["chain", "draw"])
        terms = bayesian_model.noise_terms(tops, tops + 10, model.deepest)
        noise = bayesian_model.noise_variance(
            found["sigma"].item(), found["sigma_trends"].data, terms
        )
        assert np.median(noise) ** 0.5 == pytest.approx(sigma, rel=0.2)
        assert found["sd_core"][0] == pytest.approx(core, rel=0.25)
    whole = mapping.predict(model, workers=1).totals.iloc[-1]
    assert whole["mean_lower"] < means["soc"].sum() * 1.3 / 10 < whole["mean_upper"]
    # About as wide as that of the mean of so many cores.
    least = 1.645 * np.hypot(0.2, 0.1) / count**0.5
    assert 0.85 * least < whole["mean_upper"] / whole["mean"] - 1 < 1.5 * least
