"""What a run shows in Prefect's UI: the report's sections, its progress and its log."""

import logging
import re
import time
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)
from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler

from ..core.progress import listening
from ..core.storage import key_of
from .report import Section

PROGRESS_SECONDS = 5


def artifact_key(domain: str, part: str) -> str:
    """Prefect allows only lower case, digits and dashes; two domains must still differ."""
    slug = re.sub("[^a-z0-9]+", "-", domain.lower()).strip("-")
    return "-".join(filter(None, [slug, key_of(domain)[:4] * (slug != domain), part]))


def show_sections(domain: str, sections: list[Section]) -> None:
    for section in sections:
        create_markdown_artifact(
            str(section.html), artifact_key(domain, section.key), section.title
        )


@contextmanager
def showing_progress(domain: str) -> Generator[None]:
    """Keep one artifact up to date with the loop that is running."""
    artifact: Any = create_progress_artifact(0, artifact_key(domain, "progress"), "Starting")
    shown = time.monotonic()

    def show(description: str, done: int, total: int) -> None:
        nonlocal shown
        if time.monotonic() - shown > PROGRESS_SECONDS:
            shown = time.monotonic()
            update_progress_artifact(artifact, min(100 * done / max(total, 1), 100), description)

    with listening(show):
        yield
    update_progress_artifact(artifact, 100, "Finished")


@contextmanager
def forwarding_logs() -> Generator[None]:
    """Send the stages' ordinary logging to the flow run."""
    logger, handler = logging.getLogger("domainbridge"), APILogHandler()
    handler.addFilter(lambda _: FlowRunContext.get() is not None)
    level = logger.level
    logger.setLevel(level or logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
