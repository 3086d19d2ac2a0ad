import shutil
from pathlib import Path

import pytest


@pytest.fixture
def released(tmp_path):
    """A finished run as version 0.1.0 left it, without its weights."""
    return shutil.copytree(Path(__file__).with_name("released_run"), tmp_path / "results" / "released")
