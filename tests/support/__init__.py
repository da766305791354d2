"""Helpers, fixtures' stores and scripts that the tests share."""

from pathlib import Path

SUPPORT_DIRECTORY = Path(__file__).parent
STORED_DIRECTORY = SUPPORT_DIRECTORY.parent / "stored"
REPOSITORY_ROOT = SUPPORT_DIRECTORY.parents[1]
