"""Prefect flows, deployments, artifacts and the report."""
