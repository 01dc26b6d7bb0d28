"""From fitting a classifier to a firing alert, on synthetic customers. Run it in an empty directory."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import calibd

generator = np.random.default_rng(0)
today = pd.Timestamp.now("UTC").normalize()


def simulate_customers(count: int, extra_risk: np.ndarray | float = 0) -> tuple[np.ndarray, np.ndarray]:
    features = generator.normal(size=(count, 3))
    log_odds = features @ [1.0, -0.7, 0.4] - 1.5 + extra_risk
    return features, generator.random(count) < 1 / (1 + np.exp(-log_odds))


model = LogisticRegression().fit(*simulate_customers(20_000))

# The model scores 40 customers a day. 60 days ago, a competitor entered Germany.
days_ago = np.repeat(np.arange(160, 8, -1), 40)
country = generator.choice(["de", "fr"], len(days_ago))
features, churned = simulate_customers(len(days_ago), 1.2 * ((days_ago < 60) & (country == "de")))
predictions = pd.DataFrame(
    {
        "customer": np.arange(len(days_ago)),
        "country": country,
        "scored_at": today - pd.to_timedelta(days_ago, "D"),
        "probability": model.predict_proba(features)[:, 1],
        "churned": churned,
    }
)

report = calibd.evaluate(
    predictions,
    columns={"question": "customer", "forecast_at": "scored_at", "outcome": "churned"},
    set={"due_at": "forecast_at+7d", "resolved_at": "forecast_at+7d"},
    segments=["country"],
    by="country",
)
print(report.to_frame()[["country", "questions", "brier", "gap", "verdict"]])

# In production the daemon watches the table. `--once` polls, evaluates, notifies and exits.
with closing(sqlite3.connect("app.db")) as connection:
    predictions.to_sql("predictions", connection, index=False, if_exists="replace")
Path("calibd.toml").write_text("""
[sources.churn]
kind = "sql"
url = "sqlite:///app.db"
query = "SELECT * FROM predictions"
cursor_column = "customer"
columns = { question = "customer", forecast_at = "scored_at", outcome = "churned" }
set = { due_at = "forecast_at+7d", resolved_at = "forecast_at+7d" }
segments = ["country"]

[monitors.churn]
by = ["country"]
""")
subprocess.run([sys.executable, "-m", "calibd", "run", "--once"], check=True)

with calibd.open("calibd.db") as store:
    alerts = store.backtest(recorded=True).to_frame()
for alert in alerts[alerts["resolved_at"].isna()].itertuples():
    print(f"Firing: {alert.name} on {alert.segment}. {alert.message}")
