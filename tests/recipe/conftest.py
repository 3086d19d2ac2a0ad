import pytest

from launcher.recipe.compose import load
from launcher.support.errors import Refusal


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    def write_file(name, text=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write_file


@pytest.fixture
def own(write, tmp_path, monkeypatch):
    """Writes a file into the user's config folder."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    return lambda name, text: write(f"home/hyperlaunch/{name}", text)


@pytest.fixture
def refused():
    def problems(*overrides):
        with pytest.raises(Refusal) as caught:
            load(overrides)
        return list(caught.value.problems)

    return problems
