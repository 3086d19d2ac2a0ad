import pytest

from launcher.api import load
from launcher.planning.assessment import assess
from launcher.recipe.catalog import config_folders
from launcher.recipe.listing import recipe_entries


@pytest.mark.slow
def test_every_shipped_recipe_and_aws_name_fits_its_default_instance():
    entries = [entry for entry in recipe_entries(config_folders(None)) if entry.technique != "script"]
    verdicts = {}
    for entry in entries:
        model = ["model=qwen3_8b"] if entry.model == "any" else []
        result = assess(load([f"recipes={entry.name}", *model], check_files=False), None)
        if not result.fits:
            verdicts[entry.name] = result.problems or result.unknown
    assert len(entries) > 100 and verdicts == {}
