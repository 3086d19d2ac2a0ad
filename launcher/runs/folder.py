"""The launcher's side of a run: `<base_results_dir>/<run.name>/`."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from launcher.recipe.saved import read_saved, saved_exp_dir
from launcher.recipe.schema import Config
from launcher.runs.outputs import Outputs
from launcher.support.files import read_json, write_json

ABOUT_FILE = "about.json"  # Beside the recipe that a job on a cluster gets: what its report needs from the launcher.


@dataclass(frozen=True)
class JobRecord:
    """job.json: the latest submission of a run."""

    backend: str
    id: str
    submitted_at: str
    versions: dict[str, str]
    identity: dict[str, Any]
    details: dict[str, Any] = field(default_factory=dict)  # What else the backend needs to find the job again.


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, config: Config) -> "RunFolder":
        assert config.recipes.run.name, "a config gets its name at launch"
        return cls(Path(config.base_results_dir) / config.recipes.run.name)

    @property
    def recipe_file(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def plan_file(self) -> Path:
        return self.path / "plan.json"

    @property
    def job_file(self) -> Path:
        return self.path / "job.json"

    @property
    def launch_dir(self) -> Path:
        return self.path / "launch"

    @property
    def logs_dir(self) -> Path:
        return self.path / "logs"

    def config(self) -> Config:
        return read_saved(self.recipe_file)

    def record(self) -> JobRecord | None:
        """None until the run has been submitted."""
        content = read_json(self.job_file)
        return None if content is None else JobRecord(**content)

    def write_record(self, record: JobRecord) -> None:
        write_json(self.job_file, asdict(record))

    def outputs(self) -> Outputs:
        """The outputs as this machine sees them: in `exp_dir` where that is within reach, else in this folder."""
        exp_dir = saved_exp_dir(self.recipe_file)
        return Outputs(Path(exp_dir) if exp_dir and Path(exp_dir).is_dir() else self.path)
