"""The Python API, whose names `calibd` exports."""
