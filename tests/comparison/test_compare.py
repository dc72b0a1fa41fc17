"""Scores of exact posterior draws for a normal mean, on simulated data."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pysbm
from pysbm import outside
from pysbm.comparison import compare, repair, score, verdict
from pysbm.diagnostics import FitWarning
from pysbm.errors import FitError

pytestmark = pytest.mark.filterwarnings("error::pysbm.diagnostics.FitWarning")

X = np.linspace(-1, 1, 40)
Y = 2 * X + np.random.default_rng(0).normal(size=40)
LABELS = np.array([f"jar {i}" for i in range(40)])


def slope_posterior(x, y, prior_sd):
    variance = 1 / (x @ x + prior_sd**-2)
    return variance * (x @ y), np.sqrt(variance)


def exact_fit(prior_sd=3.0, x=X, y=Y, labels=LABELS, offset=0.0):
    """Return independent draws of the slope of y = slope x + Normal(0, 1)."""
    slope = np.random.default_rng(1).normal(*slope_posterior(x, y, prior_sd), size=(4, 1000))
    curves = slope[..., None] * x
    groups = {
        "posterior": {"slope": slope},
        "expected": {"y": curves},
        "log_likelihood": {"y": stats.norm.logpdf(y, curves) + offset},
        "observed_data": {"y": y},
    }
    return az.from_dict(groups, coords={"jar": labels}, dims={"y": ["jar"]})


def exact_elpd(prior_sd=3.0, x=X, y=Y):
    rows = np.arange(len(y))
    means, sds = np.transpose([slope_posterior(x[rows != i], y[rows != i], prior_sd) for i in rows])
    return stats.norm.logpdf(y, means * x, np.hypot(1, sds * x))


def test_scores_match_exact_leave_one_out_and_arviz():
    fit = exact_fit()
    result, reference = score(fit), az.loo(fit)
    np.testing.assert_allclose(result.pointwise["elpd"], exact_elpd(), atol=0.03)
    assert list(result.pointwise.index) == list(LABELS)
    assert (result.elpd, result.se, result.p_loo) == pytest.approx(
        (reference.elpd, reference.se, reference.p), rel=1e-12
    )


def test_one_model_gets_every_metric_by_its_definition():
    fit = exact_fit()
    table = compare({"line": fit})
    row = table.loc["line"]
    density = np.exp(fit["log_likelihood"]["y"].to_numpy().reshape(-1, 40))
    curves = fit["expected"]["y"].to_numpy().reshape(-1, 40)
    p_waic = np.log(density).var(axis=0, ddof=1).sum()
    assert row["waic"] == pytest.approx(-2 * (np.log(density.mean(axis=0)).sum() - p_waic))
    assert row["lpml"] == pytest.approx(-np.log((1 / density).mean(axis=0)).sum())
    residual = ((Y - np.median(curves, axis=0)) ** 2).sum()
    assert row["r2"] == pytest.approx(1 - residual / ((Y - Y.mean()) ** 2).sum())
    signal, noise = curves.var(axis=1), (Y - curves).var(axis=1)
    assert row["bayesian_r2"] == pytest.approx(np.mean(signal / (signal + noise)))
    assert (row["looic"], row["weight"], row["elpd_diff"]) == (-2 * row["elpd"], 1, 0)
    assert "only model" in verdict(table)


def test_the_better_model_comes_first_with_unrounded_differences():
    fits = {"flat": exact_fit(0.01), "line": exact_fit()}
    table = compare(fits)
    reference = az.compare(fits, round_to="none")
    assert list(table.index) == ["line", "flat"]
    for column in ("elpd", "se", "elpd_diff", "dse"):
        np.testing.assert_allclose(table[column], reference[column], rtol=1e-10)
    np.testing.assert_allclose(table["weight"], reference["weight"], atol=1e-3)
    assert "line predicts better than flat" in verdict(table)


@pytest.mark.parametrize("seed", range(3))
def test_shuffling_one_fits_rows_changes_nothing(seed):
    order = np.random.default_rng(seed).permutation(40)
    shuffled = exact_fit(0.2, X[order], Y[order], LABELS[order])
    tables = [compare({"a": exact_fit(), "b": b}) for b in (exact_fit(0.2), shuffled)]
    np.testing.assert_allclose(*(t.select_dtypes("number") for t in tables), rtol=1e-6, atol=1e-9)


def test_stacking_survives_scores_that_underflow():
    table = compare({"good": exact_fit(offset=-800), "bad": exact_fit(offset=-810)})
    np.testing.assert_allclose(table["weight"], [1, 0], atol=1e-6)
    assert table.loc["good", "elpd"] == pytest.approx(exact_elpd().sum() - 40 * 800, abs=0.1)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"x": X[1:], "y": Y[1:], "labels": LABELS[1:]}, "40 and 39 observations.*'jar 0'"),
        ({"labels": np.char.replace(LABELS, "jar 7", "pot 7")}, "only 'a' has 'jar 7'"),
        ({"y": Y + (LABELS == "jar 3") * 1e-6}, "observation 'jar 3' is"),
    ],
)
def test_fits_to_different_data_are_refused(other, words):
    with pytest.raises(FitError, match=f"different data.*{words}"):
        compare({"a": exact_fit(), "b": exact_fit(**other)})


def test_several_variables_and_constant_terms_are_all_scored():
    fit = exact_fit()
    fit["log_likelihood"]["z"] = fit["posterior"]["slope"] * 0 - 1.5
    pointwise = score(fit).pointwise
    assert list(pointwise.index[[0, -1]]) == ["y jar 0", "z"]
    assert pointwise.loc["z", "elpd"] == pytest.approx(-1.5)


def test_a_kept_score_is_saved_and_is_dropped_when_the_draws_change(tmp_path, monkeypatch):
    fit = exact_fit()
    original = score(fit)
    assert score(fit.isel(draw=slice(500))).elpd != original.elpd
    pysbm.save(fit, tmp_path / "fit.nc")
    monkeypatch.delattr("pysbm.comparison.loo._importance_sampled")
    assert score(pysbm.load(tmp_path / "fit.nc")).pointwise.equals(original.pointwise)


def test_unusable_input_is_explained():
    fit, holed = exact_fit(), exact_fit()
    holed["log_likelihood"]["y"][0, 0, 5] = np.nan
    for arguments, words in [
        (([fit],), "fits by name"),
        (({},), "fits by name"),
        (({"a": "a.nc"},), "'a' is a str"),
        (({"a": fit.drop_nodes("log_likelihood")},), "'a': The fit has no log-likelihood"),
        (({"a": holed},), "'jar 5' is not finite"),
        (({"a": fit.isel(draw=slice(5))},), "needs 25 draws"),
        (({"a": fit}, {"b": pm.Model()}), "Unknown fit 'b'"),
    ]:
        with pytest.raises(FitError, match=words):
            compare(*arguments)


def test_a_small_lead_or_an_unsound_fit_is_no_ranking():
    assert "do not tell" in verdict(compare({"a": exact_fit(), "b": exact_fit(1.0)}))
    three = verdict(compare({"a": exact_fit(), "b": exact_fit(1.0), "c": exact_fit(0.9)}))
    assert three.count("do not tell") == 1
    stuck = exact_fit()
    stuck["posterior"]["slope"][0] += 5
    words = verdict(compare({"line": stuck, "flat": exact_fit(0.01)}))
    assert words.startswith("The fit of line has not converged")
    assert "do not tell" not in verdict(compare({"line": stuck, "same": exact_fit()}))
    assert "predicts better" not in words


def test_autocorrelated_errors_give_no_confident_ranking():
    fits = {"line": exact_fit(), "flat": exact_fit(0.01)}
    fits["line"]["log_likelihood"].attrs["correlated"] = 1
    words = verdict(compare(fits))
    assert "autocorrelated" in words
    assert "predicts better" not in words
    fits["flat"]["log_likelihood"].attrs.update(correlated=1, pointwise="sequential")
    table = compare(fits)
    assert table["weight"].isna().all()
    assert "cannot be ranked" in verdict(table)


class TestAnInfluentialObservation:
    x, y = np.r_[X[:-1], 15.0], np.r_[Y[:-1], 15.0]

    def model(self, y):
        with pm.Model(coords={"jar": LABELS}) as model:
            pm.Normal("y", pm.Normal("slope", 0, 3) * self.x, 1, observed=y, dims="jar")
        return model

    def test_repairs_stop_when_they_have_cost_too_much_unless_asked_for(self, monkeypatch):
        monkeypatch.setattr(repair, "_AFFORDABLE_VALUES", 0)
        fit = exact_fit(x=self.x, y=self.y)
        with pytest.warns(FitWarning, match="1 of 40 .* give max_matches"):
            assert score(fit, self.model(self.y)).repaired == 0
        assert score(fit, self.model(self.y), max_matches=1).unreliable == 0

    def test_repairs_do_not_outlast_a_metropolis_fit(self):
        fit = pysbm.calibration.adopt(exact_fit(x=self.x, y=self.y), self.model(self.y))
        fit.attrs["settings"] = '{"method": "metropolis"}'
        fit["sample_stats"] = fit["posterior"].to_dataset().assign_attrs(simulations=100)
        with pytest.warns(FitWarning, match="1 of 40 .* give max_matches"):
            assert score(fit, self.model(self.y)).repaired == 0

    def test_is_flagged_without_the_model(self):
        with pytest.warns(FitWarning, match="'jar 39'. Pass the model"):
            table = compare({"line": exact_fit(x=self.x, y=self.y)})
        assert "unreliable at 1 of its 40" in verdict(table)

    @pytest.mark.parametrize(("matches", "how"), [(None, "moment matching"), (0, "refit")])
    def test_is_repaired_to_its_exact_score_every_time(self, matches, how):
        first, second = (
            score(exact_fit(x=self.x, y=self.y), self.model(self.y), max_matches=matches)
            for _ in range(2)
        )
        row = first.pointwise.loc["jar 39"]
        assert (row["repair"], first.repaired, first.unreliable) == (how, 1, 0)
        assert row["original_k"] > 0.7
        assert row["elpd"] == pytest.approx(exact_elpd(x=self.x, y=self.y)[-1], abs=0.05)
        assert first.pointwise.equals(second.pointwise)

    def test_is_not_repaired_with_the_wrong_model(self):
        with pytest.raises(FitError, match="model that was sampled"):
            score(exact_fit(x=self.x, y=self.y), self.model(self.y + 1))


def test_an_outside_simulator_is_not_run_for_repairs_unless_asked():
    prior = pysbm.Prior("Normal", mu=0, sigma=3)
    line = pysbm.OutsideModel("line", _line, parameters={"slope": prior}, outputs=["y"])
    data = pysbm.Data({"time": [1, 2, 3, 12], "variable": "y", "value": [1, 2, 3, 4], "sd": 1.0})
    fit = pysbm.fit(line(data), random_seed=1, progressbar=False, cores=1)
    with outside.using(1) as tally, pytest.warns(FitWarning, match="outside simulator"):
        compare({"line": fit})
        pysbm.identifiability(fit)
    assert tally.runs == 0
    with outside.using(1) as tally, pytest.warns(FitWarning, match="To repair more"):
        score(fit, max_matches=1)
    assert tally.runs > 0


def _line(parameters, drivers):
    return {"y": parameters["slope"] * drivers["time"].to_numpy()}
