from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of real measurements and reference values beside the repository."""
    if not SHARED.is_dir():
        pytest.skip("needs the real data and reference values in ../shared")
    return SHARED
