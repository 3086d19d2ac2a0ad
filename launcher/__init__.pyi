# What __init__.py exports lazily, for type checkers and editors.
from launcher.api import *  # noqa: F403

__version__: str
