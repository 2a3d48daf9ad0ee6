"""Prefect flows, deployments, artifacts and the report."""

import os

# Prefect decides whether to send usage analytics as it is imported.
os.environ.setdefault("DO_NOT_TRACK", "1")
