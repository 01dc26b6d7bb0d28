"""The application: config, queries, ingestion, rendering, the scheduler, HTTP and the CLI."""

VERSION = "0.4.0"
