"""NannyML's default rules on simulated histories. This runs in the peers' environment, on Python 3.12.

Usage: python nannyml_alarms.py FILE.parquet REFERENCE_DAYS. For each rule, it prints the first alarm's day in
each history, or null. A chunk can raise an alarm on the day after it ends.
"""

import json
import os
import sys
import warnings

import pandas as pd

os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"
warnings.simplefilter("ignore")


# A Monday and a month's first day, so that the first chunk after the reference is whole.
ANALYSIS_START = pd.Timestamp("2024-01-01")


def find_first_alarm(calculator, rows, reference_days, column):
    rows = rows.sort_values("day")
    rows["time"] = ANALYSIS_START + pd.to_timedelta(rows["day"] - reference_days, unit="D")
    is_reference = rows["time"] < ANALYSIS_START
    reference = rows[is_reference & (rows["day"] >= reference_days % 7)]
    results = calculator.fit(reference).calculate(rows[~is_reference]).filter(period="analysis")
    chunks = results.to_df(multilevel=False)[:-1]  # the last is cut short
    ends = chunks.filter(like="end_date").iloc[:, 0][chunks[column].fillna(False).astype(bool)]
    return None if ends.empty else reference_days + (ends.iloc[0] - ANALYSIS_START).days + 1


def run_rules(rows, reference_days):
    import nannyml

    days = {}
    for name, period in (("weekly", "W"), ("monthly", "M")):
        drift = nannyml.UnivariateDriftCalculator(
            column_names=["probability"],
            treat_as_numerical=["probability"],
            timestamp_column_name="time",
            chunk_period=period,
        )
        days[f"drift, {name}"] = find_first_alarm(
            drift, rows, reference_days, "probability_jensen_shannon_alert"
        )
    performance = nannyml.PerformanceCalculator(
        y_pred_proba="probability",
        y_true="outcome",
        problem_type="classification_binary",
        metrics=["roc_auc"],
        timestamp_column_name="time",
        chunk_period="M",
    )
    outcomes = rows.drop_duplicates("question").assign(day=lambda frame: frame["published"])
    outcomes = outcomes[outcomes["day"] <= rows["day"].max()]
    days["ROC AUC, monthly"] = find_first_alarm(performance, outcomes, reference_days, "roc_auc_alert")
    return days


if __name__ == "__main__":
    histories = pd.read_parquet(sys.argv[1]).groupby("history")
    print(json.dumps([run_rules(rows, int(sys.argv[2])) for _, rows in histories]))
