"""Where the recipes and templates are: beside the package in a checkout, inside it in a wheel."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
_HOME = PACKAGE if (PACKAGE / "recipes_collection").is_dir() else PACKAGE.parent

COLLECTION = _HOME / "recipes_collection"
TEMPLATES = _HOME / "templates"
