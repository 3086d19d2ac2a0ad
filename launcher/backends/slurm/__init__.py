"""Slurm: sbatch, in a virtual environment or a container."""
