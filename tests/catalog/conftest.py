from functools import cache

import pytest

from launcher.backends import bundle

# Packing the same code again is most of a dry run's time, and these tests make hundreds of them.
packed_once = cache(bundle.code_archive)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bundle, "code_archive", packed_once)
