from tests.training.conftest import job, undisturbed  # noqa: F401
