"""NannyML's delays and false alarms on the histories of `benchmarks.early`.

Set PEER_PYTHON to an interpreter that has nannyml. Its reference is the first year, so it can raise a false
alarm in only two of the three years.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.early import SCENARIOS
from benchmarks.early_worlds import FAULT_DAY, WORLDS, inject_fault

MAX_RUNS = 30
_WORLD_NAMES = ("daily_news", "single_forecasts", "better_crowd")
_FAULTS = ("overconfident", "too_high", "frozen", "stuck", "inverted")


def _simulate_history(world_name, scenario, seed):
    rng = np.random.default_rng(seed)
    if scenario is None:
        world = WORLDS[world_name](rng)
    else:
        world = WORLDS[world_name](rng, FAULT_DAY + scenario.follow_days)
        world = inject_fault(world, scenario.fault, rng, ramp_days=scenario.ramp_days)
    forecasts, questions = world.forecasts, world.questions[world.forecasts.question]
    rows = pd.DataFrame(
        {
            "history": seed,
            "question": forecasts.question,
            "day": forecasts.day,
            "probability": forecasts.value,
            "outcome": questions.outcome.astype(int),
            "published": questions.published,
        }
    )
    return rows[rows["day"] <= world.questions.opened.max()]


def _run_peer(rows_to_run, run_count):
    """Return, for each row of `rows_to_run`, each rule's first alarm day in each run."""
    cases = [(*row, seed) for row in rows_to_run for seed in range(run_count)]
    histories = (_simulate_history(*case).assign(history=index) for index, case in enumerate(cases))
    with tempfile.TemporaryDirectory() as directory:
        pd.concat(histories).to_parquet(path := Path(directory, "histories.parquet"))
        script = Path(__file__).with_name("nannyml_alarms.py")
        output = subprocess.check_output([os.environ["PEER_PYTHON"], "-P", script, path, str(FAULT_DAY)])
    days = pd.DataFrame(json.loads(output), dtype=float).fillna(np.inf)
    return [days[start : start + run_count] for start in range(0, len(days), run_count)]


def measure_peer(_pool, run_count):
    if "PEER_PYTHON" not in os.environ:
        print("NannyML was not run: set PEER_PYTHON to an interpreter that has it.")
        return True
    rows = [(name, None) for name in _WORLD_NAMES[:2]]
    rows += [(row.world, row) for row in SCENARIOS if row.world in _WORLD_NAMES and row.fault in _FAULTS]
    table = {}
    for (name, scenario), days in zip(rows, _run_peer(rows, min(run_count, MAX_RUNS)), strict=True):
        if scenario:
            table[f"{scenario}: median days"] = (days - FAULT_DAY).median().map("{:g}".format)
        else:
            table[f"{name}: runs with a false alarm"] = np.isfinite(days).mean().map("{:.0%}".format)
    print("NannyML", pd.DataFrame(table).T.to_string(), sep="\n")
    return True
