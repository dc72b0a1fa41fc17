"""Compile and run the programs in ``stan/`` with the CmdStan that ``CMDSTAN`` points to."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import execute

SOURCES = Path(__file__).parent / "stan"
# The best of the settings tried. A dense metric, a higher target acceptance and another length
# of warm-up gave no more samples per second; nor did STAN_CPP_OPTIMS with -march=native.
WARMUP = 400
MAKE_OPTIONS = ["PRECOMPILED_HEADERS=true", "STAN_NO_RANGE_CHECKS=true"]


def available() -> bool:
    """Find CmdStan, and build its own objects and header, which count as its installation."""
    if "CMDSTAN" not in os.environ:
        print("Skipped Stan: set CMDSTAN to a CmdStan folder.\n")
        return False
    _make("build")
    version = execute(Path(os.environ["CMDSTAN"], "bin", "stanc"), "--version").strip()
    compiler = execute(os.environ.get("CXX", "g++"), "--version").splitlines()[0]
    print(f"{version}; {compiler}.\n")
    return True


def build(programs: Sequence[str], folder: Path, cores: int) -> None:
    """Compile programs into ``folder``."""
    shutil.copytree(SOURCES, folder, dirs_exist_ok=True)
    flags = f"STANCFLAGS=--O1 --include-paths={folder}"
    targets = [folder / program for program in programs]
    _make(f"-j{cores}", flags, *targets)


def _make(*arguments: Any) -> None:
    execute("make", *MAKE_OPTIONS, *arguments, cwd=os.environ["CMDSTAN"])


@dataclass(frozen=True)
class Program:
    """A compiled program with its data."""

    executable: Path
    ratio: Sequence[float]
    tolerance: float

    def _write(self, suffix: str, values: Mapping[str, Any]) -> Path:
        path = self.executable.with_suffix(suffix)
        path.write_text(json.dumps(values))
        return path

    def _data(self) -> Path:
        values = {"years": len(self.ratio), "ratio": self.ratio, "tolerance": self.tolerance}
        return self._write(".data.json", values)

    def gradient(self, parameters: Mapping[str, float]) -> np.ndarray:
        """Return the gradient that the sampler sees at these parameters."""
        output = self.executable.with_suffix(".csv")
        execute(
            self.executable,
            *("log_prob", f"constrained_params={self._write('.point.json', parameters)}"),
            *("data", f"file={self._data()}", "output", f"file={output}", "sig_figs=17"),
        )
        return pd.read_csv(output, comment="#").to_numpy()[0, 1:]

    def sample(self, draws: int, seed: int, cores: int) -> list[Path]:
        """Run four chains, each in its own process, and return their files."""
        data = self._data()

        def chain(number: int) -> Path:
            output = self.executable.with_suffix(f".{number}.csv")
            execute(
                self.executable,
                *("sample", f"num_samples={draws}", f"num_warmup={WARMUP}"),
                *(f"id={number}", "random", f"seed={seed}", "init=1", "data", f"file={data}"),
                *("output", f"file={output}", "refresh=0"),
            )
            return output

        with ThreadPoolExecutor(cores) as pool:
            return list(pool.map(chain, range(1, 5)))


def read_draws(files: Sequence[Path]) -> dict[str, np.ndarray]:
    """Return each column as an array of chains by draws."""
    chains = [pd.read_csv(file, comment="#") for file in files]
    return {name: np.stack([chain[name] for chain in chains]) for name in chains[0]}
