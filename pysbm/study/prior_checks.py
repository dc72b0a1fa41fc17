"""What a study's models predict from their priors alone, before any fitting."""

from pathlib import Path

from pysbm import report
from pysbm.calibration.results import fitted, prior_predictive
from pysbm.errors import Problems
from pysbm.study.folder import REPORT, Folder, Log, refuse_results, write_results
from pysbm.study.reading import Study
from pysbm.study.running import Results
from pysbm.tables.writing import stacked

_TABLE = "prior_predictive"


def check_priors(study: Study, out: str | Path | None = None, *, log: Log = print) -> Results:
    """Simulate the observations from each model's priors, and write the table and a report.

    Analyses that need no fit, such as the screening of parameters, are made too.

    Parameters
    ----------
    study
        From ``read``.
    out
        The folder; by default ``results/<name of the study>/priors``.
    log
        Takes each line of the findings.
    """
    target = Path("results", study.name, "priors") if out is None else Path(out).expanduser()
    names = [_TABLE, *(name for analysis in study.analyses.values() for name in analysis.tables)]
    with Folder.locked(target, [REPORT, *(f"{name}.csv" for name in names)], log) as folder:
        refuse_results(folder)
        problems, rows, accounts = Problems(), {}, []
        for label, recipe in study.recipes.items():
            with problems.noted(label):
                draws = prior_predictive(recipe.build(), random_seed=study.sampling.seed)
                failed = draws.attrs["failed_draws"]
                rows[label] = fitted(draws).reset_index().assign(failed_draws=failed)
                accounts.append(report.prior_account(label, recipe, rows[label]))
                log(f"{label}: {' '.join(accounts[-1].blocks['priors'].remarks)}")
        problems.raise_all()
        tables = {_TABLE: stacked(rows, "model")}
        sections: list[report.Section] = []
        for analysis in study.analyses.values():
            findings = analysis.before_fitting(study.recipes, study.sampling.seed)
            tables |= findings.tables
            sections += findings.sections
        page = report.page(study.title, study.description, accounts, tables, sections=sections)
        folder.clear(log=log)
        write_results(folder, tables, page)
    return Results(target, tables)
