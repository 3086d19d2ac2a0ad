"""`Run`: find a run by its folder or name, and use its model."""

import logging
import secrets
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.api.attached_images import Pictures, image_settings
from launcher.api.chat import Chat
from launcher.api.exporting import export
from launcher.api.loading import load
from launcher.api.model_process import ModelProcess
from launcher.api.model_tools import generate
from launcher.api.run_job import RunJob
from launcher.api.serving import Server, serve
from launcher.backends.protocol import State
from launcher.runs.export_options import ExportOptions
from launcher.runs.folder import RunFolder
from launcher.runs.inference import DEFAULT_MAX_NEW_TOKENS, Sampling
from launcher.runs.progress import ProgressLine
from launcher.support.errors import Refusal, did_you_mean
from launcher.support.files import read_json
from launcher.support.folders import SET_ASIDE

if TYPE_CHECKING:
    from launcher.api.deploying import Confirm, Deployment
    from launcher.backends.deploy.plan import DeploymentPlan

logger = logging.getLogger(__name__)


def results_dir(overrides: Sequence[str] = (), config_dir: str | None = None) -> Path:
    return Path(load(overrides, config_dir=config_dir, check_files=False).base_results_dir)


@dataclass(frozen=True)
class Run(RunJob):
    """A run, on any backend. These methods find it and use its model, and those of `RunJob` follow its job."""

    @classmethod
    def find(cls, name_or_folder: str, overrides: Sequence[str] = (), config_dir: str | None = None) -> "Run":
        """Find a run by its folder, or by its name under the `base_results_dir` of the overrides and site settings."""
        folder = RunFolder(Path(name_or_folder).expanduser().absolute())
        if folder.recipe_file.is_file():
            return cls(folder)
        base = results_dir(overrides, config_dir)
        folder = RunFolder(base / name_or_folder)
        if folder.recipe_file.is_file():
            return cls(folder)
        hint = did_you_mean(name_or_folder, (path.parent.name for path in base.glob("*/recipe.yaml")))
        raise Refusal(f"{name_or_folder} is neither a run folder nor a run under {base}.{hint}")

    @classmethod
    def all_under(cls, base: Path) -> list["Run"]:
        """List the runs in a results folder, oldest first, without those that were set aside."""
        recipes = sorted(base.glob("*/recipe.yaml"), key=lambda path: (path.stat().st_mtime, path))
        return [cls(RunFolder(path.parent)) for path in recipes if SET_ASIDE not in path.parent.name]

    def _load_model(self) -> ModelProcess:
        """Load the finished model, or else the best or the latest checkpoint."""
        if self.folder.outputs().model_dir.is_dir() or self.status().state is State.FINISHED:
            return ModelProcess(self.folder, self.model_path())
        logger.info("%s has not finished, so a checkpoint is used.", self.name)
        with tempfile.TemporaryDirectory() as scratch:
            kind = "adapter" if self.folder.config().recipes.tuning.uses_adapters else "merged"
            return ModelProcess(self.folder, self.export(Path(scratch, "model"), format=kind, check=False))

    def chat(
        self,
        *,
        system_prompt: str | None = None,
        max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Chat:
        """Load the model, and start a conversation. By default it has the run's system prompt, and a new seed."""
        sampling = Sampling(max_new_tokens, temperature, top_p, secrets.randbits(32) if seed is None else seed)
        recipe = self.folder.config().recipes
        if recipe.technique.data_kind == "text":
            logger.warning("%s was trained on raw text, and may not chat. `generate` continues a text.", self.name)
        if system_prompt is None:
            system_prompt = recipe.data.system_prompt or None
        return Chat(self._load_model(), sampling, system_prompt, self.folder)

    def predict(
        self,
        data: str | Path,
        output: str | Path,
        *,
        column: str | None = None,
        image_folder: str | Path | None = None,
        max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        batch_size: int = 32,
        on_progress: Callable[[ProgressLine], None] | None = None,
    ) -> Path:
        """Write the records of `data` to `output`, each with its answer as `prediction`. Returns the file's path."""
        from launcher.api.predicting import predict

        if "://" in str(output):
            raise Refusal(f"The output must be a file on this machine, not {output}.")
        path = Path(output).expanduser().absolute()
        sampling = Sampling(max_new_tokens, temperature, top_p, seed)
        predict(
            self.folder.config(),
            self._load_model,
            str(data),
            path,
            column=column,
            images=image_settings(self.folder, image_folder),
            data_summary=read_json(self.folder.outputs().data_file) or {},
            sampling=sampling,
            batch_size=batch_size,
            on_progress=on_progress,
        )
        return path

    def serve(
        self,
        *,
        server: str = "auto",
        model: str | Path | None = None,
        host: str = "127.0.0.1",
        port: int = 8000,
        server_args: Sequence[str] = (),
    ) -> Server:
        """Start an OpenAI-compatible server, and return once it answers. `model` is an earlier export to serve."""
        return serve(
            self.folder,
            lambda folder, kind: self.export(folder, format=kind, check=kind == "gguf"),
            server=server,
            model=Path(model).expanduser().absolute() if model else None,
            host=host,
            port=port,
            server_args=server_args,
        )

    def plan_deployment(self, **options: Any) -> "DeploymentPlan":
        """Return what `deploy` would create with these options, and its cost. This is the dry run."""
        from launcher.api.deploying import plan_only

        return plan_only(self.folder, options)

    def deploy(self, *, confirm: "Confirm" = False, wait: bool = True, **options: Any) -> "Deployment":
        """Serve the model on AWS. The options are the flags of `hyperlaunch deploy`, such as `instance_type`.

        Nothing is created unless `confirm` is True, or a function that is given the plan and returns True.
        """
        from launcher.api.deploying import deploy

        def export(to: Path, dtype: str | None) -> None:
            if not self.folder.outputs().has_model():
                self.fetch()
            self.export(output=to, dtype=dtype)

        return deploy(self.folder, options, export, confirm=confirm, wait=wait)

    def deployment(self) -> "Deployment | None":
        """Return what `deploy` has made for this run, if anything."""
        from launcher.api.deploying import Deployment

        return Deployment.of(self.folder)

    def undeploy(self) -> "Deployment | None":
        """Delete all that `deploy` made on AWS, and return the deployment that was removed."""
        from launcher.api.deploying import undeploy

        return undeploy(self.folder)

    def export(
        self,
        output: str | Path | None = None,
        *,
        step: int | None = None,
        format: str = "merged",
        dtype: str | None = None,
        quantization: str | None = None,
        push_to_hub: str | None = None,
        public: bool = False,
        check: bool = True,
    ) -> Path:
        """Export the finished model or a checkpoint as `merged`, `adapter` or `gguf`, and return its folder.

        `output` must be new or empty; by default the folder is among the run's outputs. See docs/guides/export.md.
        """
        options = ExportOptions(format, dtype, quantization and quantization.lower(), push_to_hub, public, check)
        return export(self.folder, output, step, options)

    def generate(
        self,
        prompt: str,
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        base: bool = False,
        images: Pictures = (),
    ) -> str:
        """Return the model's answer to one prompt. Each call loads the model anew."""
        return generate(self.folder, prompt, max_new_tokens, temperature, base, capture=True, images=images)
