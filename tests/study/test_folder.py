import pytest

from pysbm.errors import StudyError
from pysbm.study.folder import Folder


def write(folder, name, text, inputs=""):
    with folder.writing(name, inputs) as path:
        path.write_text(text)


def test_a_file_that_pysbm_did_not_write_is_never_overwritten(tmp_path):
    (tmp_path / "fitted.csv").write_text("mine")
    with pytest.raises(StudyError, match="fitted.csv"), Folder.locked(tmp_path, ["fitted.csv"]):
        pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_nor_is_one_that_appears_during_the_run(tmp_path):
    with Folder.locked(tmp_path, ["fitted.csv"]) as folder:
        (tmp_path / "fitted.csv").write_text("mine")
        with pytest.raises(StudyError, match="fitted.csv"):
            write(folder, "fitted.csv", "ours")
    assert (tmp_path / "fitted.csv").read_text() == "mine"


def test_edited_tables_and_old_fits_are_kept_aside(tmp_path):
    for edit in ("first edit", "second edit"):
        with Folder.locked(tmp_path, []) as folder:
            for name in ("edited.csv", "plain.csv", "fit.nc"):
                write(folder, name, name)
            (tmp_path / "edited.csv").write_text(edit)
            folder.clear()
    kept = sorted(path.read_text() for path in (tmp_path / "earlier").iterdir())
    assert kept == ["first edit", "fit.nc", "second edit"]
    assert not list(tmp_path.glob("[!.]*.*"))


def test_the_last_results_outlast_a_run_that_fails(tmp_path):
    with Folder.locked(tmp_path, []) as folder:
        write(folder, "maps/soc.tif", "finished")
    with pytest.raises(KeyboardInterrupt), Folder.locked(tmp_path, []) as folder:
        folder.clear()
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.glob("earlier/*/maps/soc.tif")] == ["finished"]


def test_a_second_run_is_refused_until_the_first_ends(tmp_path):
    with (
        Folder.locked(tmp_path, []),
        pytest.raises(StudyError, match="Another run"),
        Folder.locked(tmp_path, []),
    ):
        pass
    with Folder.locked(tmp_path, []) as folder:
        assert folder.written() == []


def test_an_interrupted_write_leaves_nothing(tmp_path):
    with Folder.locked(tmp_path, []) as folder:
        with pytest.raises(KeyboardInterrupt), folder.writing("fit.nc", "a") as path:
            path.write_text("half")
            raise KeyboardInterrupt
        assert not (tmp_path / "fit.nc").exists()
        write(folder, "fit.nc", "whole", "a")
        assert folder.holds("fit.nc", "a")
        assert not folder.holds("fit.nc", "b")
