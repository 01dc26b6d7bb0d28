"""NannyML's and Evidently's reports by segment. This runs in their own environment, on Python 3.12.

Usage: python monitoring_peers.py nannyml|evidently FILE.parquet. It prints each segment's ROC AUC as JSON.
"""

import json
import os
import sys

import pandas as pd

os.environ.update(NML_DISABLE_USAGE_LOGGING="1", DO_NOT_TRACK="1", EVIDENTLY_DISABLE_TELEMETRY="1")


def run_nannyml(frame: pd.DataFrame) -> dict[str, float]:
    """One calculator, fitted once on a small reference, with one chunk for each segment."""
    import nannyml

    frame = frame.assign(predicted=(frame["probability"] > 0.5).astype(int))
    calculator = nannyml.PerformanceCalculator(
        y_pred_proba="probability",
        y_pred="predicted",
        y_true="outcome",
        problem_type="classification_binary",
        metrics=["roc_auc", "average_precision", "f1"],
        chunk_number=1,
    ).fit(frame[:10_000])
    return {
        str(segment): float(calculator.calculate(rows).to_df()["roc_auc"]["value"].iloc[-1])
        for segment, rows in frame.groupby("country")
    }


def run_evidently(frame: pd.DataFrame) -> dict[str, float]:
    """The default classification report for each segment."""
    from evidently import BinaryClassification, DataDefinition, Dataset, Report
    from evidently.presets import ClassificationPreset

    definition = DataDefinition(
        classification=[BinaryClassification(target="outcome", prediction_probas="probability")]
    )
    areas = {}
    for segment, rows in frame.groupby("country"):
        dataset = Dataset.from_pandas(rows[["outcome", "probability"]], data_definition=definition)
        metrics = Report([ClassificationPreset()]).run(dataset).dict()["metrics"]
        areas[str(segment)] = next(
            float(entry["value"]) for entry in metrics if entry["metric_name"].startswith("RocAuc")
        )
    return areas


if __name__ == "__main__":
    run_report = {"nannyml": run_nannyml, "evidently": run_evidently}[sys.argv[1]]
    print(json.dumps(run_report(pd.read_parquet(sys.argv[2]))))
