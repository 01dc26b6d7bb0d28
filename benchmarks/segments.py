"""Time a report by segment, as whole processes, against NannyML's and Evidently's on the same rows.

The peers need an environment of their own:

    uv venv --python 3.12 /tmp/peers && uv pip install -p /tmp/peers nannyml evidently pyarrow 'pandas<3'
    python -m benchmarks.segments --peers /tmp/peers/bin/python

Each time is the least of `--runs`, and the memory is the greatest. It fails if an AUC differs.
"""

import argparse
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

SEGMENT_COUNT = 20
AUC_TOLERANCE = 1e-6  # calibd ranks probabilities in single precision
SETTINGS = {"due_at": "forecast_at+30d", "resolved_at": "forecast_at+30d"}
EVALUATE_SCRIPT = f"""
import json, sys, calibd, pandas
report = calibd.evaluate(pandas.read_parquet(sys.argv[1]), set={SETTINGS}, segments=["country"], by="country")
print(json.dumps(report.to_dict()))
"""


class Measurement(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float
    areas: dict[str, float]  # the AUC by segment


def write_predictions(directory, row_count):
    """Write a year of a classifier's predictions, one a question, as Parquet and as a SQLite table."""
    generator = np.random.default_rng(0)
    probability = 1 / (1 + np.exp(-generator.normal(-2, 1.2, row_count)))
    seconds = np.sort(generator.integers(365 * 86_400, size=row_count))
    frame = pd.DataFrame(
        {
            "question": np.arange(row_count),
            "country": generator.choice([f"c{index:02}" for index in range(SEGMENT_COUNT)], row_count),
            "forecast_at": pd.Timestamp("2025-01-01", tz="UTC") + pd.to_timedelta(seconds, unit="s"),
            "probability": probability,
            "outcome": (generator.random(row_count) < probability).astype(int),
        }
    )
    frame.to_parquet(directory / "predictions.parquet")
    with closing(sqlite3.connect(directory / "warehouse.db")) as connection:
        frame.to_sql("predictions", connection, index=False, chunksize=100_000)


def list_pipelines(directory, peers_python):
    """Return the commands of each pipeline. Its last command prints the result."""
    parquet, calibd = directory / "predictions.parquet", [sys.executable, "-m", "calibd"]
    database = ["--db", directory / "calibd.db"]
    options = [*database, "--source", "data", "--segment", "country"]
    options += [*("--set", f"{name}={value}") for name, value in SETTINGS.items()]
    query = [f"sqlite:///{directory}/warehouse.db", "--query", "SELECT * FROM predictions"]
    report = [*calibd, "report", *database, "--by", "country", "--json"]
    script = Path(__file__).with_name("monitoring_peers.py")
    peers = ("nannyml", "evidently") if peers_python else ()
    return {
        **{name: [[peers_python, script, name, parquet]] for name in peers},
        "evaluate": [[sys.executable, "-c", EVALUATE_SCRIPT, parquet]],
        "parquet": [[*calibd, "import", parquet, *options], report],
        "query": [[*calibd, "import", *query, *options], report],
    }


def measure_pipeline(commands, directory):
    """Run `commands` in turn, on a new database and an empty cache."""
    for path in directory.glob("calibd.db*"):
        path.unlink()
    started_at, cpu_seconds, peak_megabytes = time.perf_counter(), 0.0, 0.0
    with tempfile.TemporaryDirectory() as cache, (directory / "errors.log").open("w+") as errors:
        for command in commands:
            environment = os.environ | {"XDG_CACHE_HOME": cache}
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment) as process:
                output = process.stdout.read()
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"{command} failed:\n{Path(errors.name).read_text()}")
            cpu_seconds += usage.ru_utime + usage.ru_stime
            peak_megabytes = max(peak_megabytes, usage.ru_maxrss * 1024 / 1e6)
        wall_seconds = time.perf_counter() - started_at
    areas = json.loads(output)
    if "results" in areas:
        areas = {part["part"]: part["diagnostics"]["auc"]["value"] for part in areas["results"][0]["parts"]}
    return Measurement(wall_seconds, cpu_seconds, peak_megabytes, areas)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--peers", metavar="PYTHON", help="the peers' interpreter; without it, only calibd runs"
    )
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="of nannyml, evidently, evaluate, parquet and query")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        # In a child, because Linux counts this process's memory in the peak of each that it starts.
        with ProcessPoolExecutor(1) as executor:
            executor.submit(write_predictions, directory, arguments.rows).result()
        print(f"{'':10} {'wall s':>7} {'CPU s':>7} {'MB':>6}  times as fast, by wall time, as")
        expected_areas, peer_seconds = None, {}
        for name, commands in list_pipelines(directory, arguments.peers).items():
            if arguments.only and name not in arguments.only:
                continue
            runs = [measure_pipeline(commands, directory) for _ in range(arguments.runs)]
            wall_seconds, cpu_seconds, megabytes, areas = zip(*runs, strict=True)
            expected_areas = expected_areas or areas[0]
            differences = [abs(areas[0][segment] - area) for segment, area in expected_areas.items()]
            if len(differences) != SEGMENT_COUNT or max(differences) > AUC_TOLERANCE:
                sys.exit(f"{name}: its AUCs are {areas[0]}, but expected {expected_areas}")
            ratios = ", ".join(
                f"{peer} {seconds / min(wall_seconds):.2f}" for peer, seconds in peer_seconds.items()
            )
            figures = f"{min(wall_seconds):7.1f} {min(cpu_seconds):7.1f} {max(megabytes):6.0f}"
            print(f"{name:10} {figures}  {ratios}", flush=True)
            if commands[0][0] != sys.executable:
                peer_seconds[name] = min(wall_seconds)


if __name__ == "__main__":
    main()
