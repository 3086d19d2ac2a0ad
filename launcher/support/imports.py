"""Importing large libraries quickly."""

import gc
from importlib import import_module
from types import ModuleType


def import_quickly(name: str, *, own_process: bool = True) -> ModuleType:
    """Imports make many objects and no garbage, and collecting among them takes a fifth of their time.

    In a process of our own, later collections skip those objects too.
    """
    gc.disable()
    try:
        return import_module(name)
    finally:
        if own_process:
            gc.freeze()
        gc.enable()
