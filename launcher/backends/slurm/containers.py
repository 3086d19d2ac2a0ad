"""Run a Slurm job in a container: its mounts, and the arguments for Pyxis or Docker."""

import os
import re
import shlex
from pathlib import Path

from launcher.backends.inputs import image_folders, is_within, local_inputs, warn_of_missing_inputs
from launcher.backends.job import NativeJob
from launcher.recipe.schema.base import exists
from launcher.recipe.schema.clusters import Slurm
from launcher.recipe.schema.recipe import replaces_nodes
from launcher.support.credentials import is_secret_variable
from launcher.support.errors import Refusal
from launcher.support.process import FIRST_NODE_FILE_VARIABLE, REPLACEMENT_VARIABLE
from launcher.support.store import is_s3

_RENDEZVOUS_VARIABLES = ("PET_NNODES", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT", "SLURM_JOB_ID")
_DOCKER_OPTIONS = ("--rm", "--init", "--network=host", "--ipc=host", "--ulimit=memlock=-1", "--entrypoint=")
_CACHE_VARIABLES = ("HF_HOME", "HYPERLAUNCH_CACHE_DIR")
_SQUASHFS_SUFFIXES = (".sqsh", ".squashfs")
# The first part of a name is a registry if it has a dot or a port, is localhost, or ends in #.
_IMAGE_WITH_REGISTRY = re.compile(
    r"(?P<user>[^/#]+@)?(?P<registry>[^/#]+(?=#)|[^/#]*[.:][^/#]*|localhost)[/#](?P<name>.+)"
)


def container_runtime(job: NativeJob, cluster: Slurm) -> str | None:
    """Return `pyxis` or `docker`, or None for a job without a container."""
    image = job.config.container
    if not image:
        return None
    if cluster.container_runtime != "auto":
        return cluster.container_runtime
    return "pyxis" if image.endswith(_SQUASHFS_SUFFIXES) or "#" in image else "docker"


def _split_arguments(items: list[str], key: str) -> list[str]:
    try:
        return [word for item in items for word in shlex.split(item)]
    except ValueError as error:
        raise Refusal(f"{key}: {error}. Quote it as you would in a shell.") from None


def srun_args(cluster: Slurm) -> list[str]:
    return _split_arguments(cluster.srun_args, "cluster.srun_args")


def _docker_args(cluster: Slurm) -> list[str]:
    return _split_arguments(cluster.slurm_docker_cfg.docker_args, "cluster.slurm_docker_cfg.docker_args")


def _values_of(words: list[str], *options: str) -> list[str]:
    """Return the values that a command line gives these options, as `OPTION=VALUE` or `OPTION VALUE`."""
    values = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        option, equals, value = word.partition("=")
        if option in options:
            values.append(value if equals else following)
    return values


def chooses_docker_user(cluster: Slurm) -> bool:
    """Return whether `docker_args` says which user the job runs as."""
    return bool(_values_of(_docker_args(cluster), "--user", "-u"))


def output_folders(job: NativeJob) -> list[str]:
    """Return the folders besides the run folder that the job writes to."""
    recipe = job.config.recipes
    store = recipe.diloco.store if recipe.trainer.strategy == "diloco" else None
    folders = recipe.exp_manager.exp_dir, recipe.exp_manager.checkpoint_dir, store
    return [folder for folder in folders if folder and not is_s3(folder)]


def _mounts(job: NativeJob, cluster: Slurm) -> list[str]:
    """Return the user's mounts, and whatever else the job reads or writes on this machine's disks."""
    mounts = [mount if ":" in mount else f"{mount}:{mount}" for mount in cluster.container_mounts]
    inputs = [str(found.root) for found in local_inputs(job.config)] + image_folders(job.config)
    if run_folder := job.config.recipes.evaluation.held_out_by:
        inputs.append(run_folder)
    for path in (str(job.folder.path), *output_folders(job), *inputs):
        if not any(is_within(path, mount.split(":")[1]) for mount in mounts):
            if ":" in path or "," in path:
                raise Refusal(f"{path} cannot be mounted in a container: it has ':' or ','. Mount a folder above it.")
            mounts.append(f"{path}:{path}")
    return mounts


def _mount_targets(job: NativeJob, cluster: Slurm, own_mounts: list[str]) -> list[str]:
    """Return the paths in the container of every mount, also of those in `docker_args` or `srun_args`."""
    mounts = list(own_mounts)
    if container_runtime(job, cluster) == "pyxis":
        mounts += [each for value in _values_of(srun_args(cluster), "--container-mounts") for each in value.split(",")]
    else:
        mounts += _values_of(_docker_args(cluster), "--volume", "-v")
        for value in _values_of(_docker_args(cluster), "--mount"):
            mounts += _values_of(value.split(","), "target", "destination", "dst")
    return [mount.split(":")[1] if ":" in mount else mount for mount in mounts if mount]


def mounted_caches(job: NativeJob, cluster: Slurm) -> list[str]:
    """Return the cache folders that have the same path on the node and in the container."""
    if not job.config.container:
        return []
    pairs = [mount.split(":")[:2] for mount in _mounts(job, cluster)]
    folders = [job.env[name] for name in _CACHE_VARIABLES if name in job.env]
    return [each for each in folders if any(source == target and is_within(each, target) for source, target in pairs)]


def _warn_of_unwritable_folders(job: NativeJob, cluster: Slurm) -> None:
    """Warn of folders such as those that a job left when it ran as root."""
    for folder in [job.folder.path, *map(Path, [*output_folders(job), *mounted_caches(job, cluster)])]:
        if denied := next((each for each in [folder, *folder.glob("*/")] if _is_read_only(each)), None):
            job.warn(
                f"You cannot write to {denied}, and the job runs as you. Change its owner with `chown -R`, or add "
                "--user=root to cluster.slurm_docker_cfg.docker_args."
            )


def _is_read_only(folder: Path) -> bool:
    return exists(str(folder)) and not os.access(folder, os.W_OK)


def check_mounts(job: NativeJob, cluster: Slurm) -> None:
    """Warn of the inputs and caches that the job will not find in its container."""
    mounts = _mounts(job, cluster)
    targets = _mount_targets(job, cluster, mounts)

    def is_mounted(path: str) -> bool:
        return any(is_within(path, target) for target in targets)

    warn_of_missing_inputs(job, job_sees=is_mounted, mounts="a mount of the container (cluster.container_mounts)")
    real_targets = [Path(target).resolve() for target in targets]  # A mounted path may itself be a link.
    for found in local_inputs(job.config):
        for file in found.files().values():
            real_file = file.resolve()
            if not any(is_within(real_file, target) for target in real_targets):
                job.warn(
                    f"{found.key}: {file} is a link to {real_file}, which is outside every mount of the container. "
                    f"Add {real_file.parent} to cluster.container_mounts."
                )
                break
    is_pyxis = container_runtime(job, cluster) == "pyxis"
    is_read_only = is_pyxis and "--container-readonly" in srun_args(cluster)
    for name in _CACHE_VARIABLES:
        folder = job.env.get(name)
        if folder and not is_mounted(folder):
            job.warn(
                f"env_vars.{name}: {folder} is outside every mount of the container, so the job may be unable to "
                "write there, and keeps nothing there. Add it to cluster.container_mounts."
            )
        elif not folder and is_read_only:
            job.warn(f"--container-readonly may leave the job no cache. Set env_vars.{name} to a mounted folder.")
    if not is_pyxis and not chooses_docker_user(cluster):
        _warn_of_unwritable_folders(job, cluster)
        for target in targets:
            if is_within(target, "/root") and f"{target}:{target}" not in mounts:
                job.warn(
                    f"The mount at {target} is in root's home, and the job runs as you. Mount it elsewhere and name "
                    "it in env_vars, such as HF_HOME, or add --user=root to cluster.slurm_docker_cfg.docker_args."
                )


def _enroot_image(image: str) -> str:
    """Return an image's name as enroot 3 reads it: `[USER@][REGISTRY#]NAME[:TAG]`. enroot 4 reads that too.

    By NVIDIA/enroot's src/docker.sh, version 3 takes `@` for the end of a user name, and sends the tag to the
    registry as it is, so a digest can take its place. Docker Hub's API is not at docker.io.
    """
    if Path(image).is_file():
        return str(Path(image).absolute())
    image = image.removeprefix("docker://")
    if image.startswith(("/", ".")) or image.endswith(_SQUASHFS_SUFFIXES) or "://" in image:
        return image
    image = re.sub(r"(?::[\w.-]+)?@(sha256:\w+)$", r":\1", image)
    found = _IMAGE_WITH_REGISTRY.fullmatch(image)
    if not found:
        return image
    user, registry, name = found.groups("")
    if registry in ("docker.io", "index.docker.io", "registry-1.docker.io"):
        registry = "registry-1.docker.io"
        name = name if "/" in name else f"library/{name}"
    return f"{user}{registry}#{name}"


def pyxis_arguments(job: NativeJob, cluster: Slurm) -> list[str]:
    image = _enroot_image(str(job.config.container))
    arguments = [f"--container-image={image}", f"--container-mounts={','.join(_mounts(job, cluster))}"]
    # enroot's root is read-only by default, and the caches are in the home folder. Pyxis refuses both options at once.
    if "--container-readonly" not in srun_args(cluster):
        arguments.append("--container-writable")
    # An image's own variables outrank the host's. node.sh sets the plain ones again, but cannot hold a secret.
    may_be_in_image = [name for name in job.config.env_vars if name not in job.env and not is_secret_variable(name)]
    if may_be_in_image:
        arguments.append(f"--container-env={','.join(may_be_in_image)}")
    return arguments


def docker_arguments(job: NativeJob, cluster: Slurm) -> list[str]:
    # A name alone passes the variable's value on, so that no secret stands in a command line.
    recovery = (FIRST_NODE_FILE_VARIABLE, REPLACEMENT_VARIABLE) if replaces_nodes(job.config.recipes) else ()
    names = [*_RENDEZVOUS_VARIABLES, *recovery, *job.node_env, *job.secret_names]
    return [
        *_DOCKER_OPTIONS,
        *(f"--env={name}" for name in names),
        *(f"--volume={mount}" for mount in _mounts(job, cluster)),
        *_docker_args(cluster),
        str(job.config.container),
    ]
