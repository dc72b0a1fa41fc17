"""The studies in benchmarks/studies, read from the published files as they are."""

import re
from pathlib import Path

import pytest

STUDIES = Path(__file__).resolve().parents[2] / "benchmarks" / "studies"

pytestmark = pytest.mark.usefixtures("shared")


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("haddix", ["462"]),
        ("craine", ["438"]),
        ("howland", ["3,835"]),
        ("mesocosms", ["449"] * 2),
        ("highfield", ["28"] * 4),
        ("shale-hills", ["391"] * 2),
        ("lettosuo", ["41"] * 4),
    ],
)
def test_each_study_passes_its_checks(name, counts, command):
    status, output = command("check", STUDIES / f"{name}.toml")
    assert status == 0
    assert re.findall(r"to ([\d,]+) observations", output) == counts


def test_craine_as_labelled_is_refused_naming_the_impossible_soils(command):
    message, _ = command("check", STUDIES / "craine-as-labelled.toml")
    named = re.findall(r"'(\w+)' \(", message)
    assert named == ["CDR", "JEP", "JRN", "KAN", "ORD", "SGS", "SJQ", "SRE"]
