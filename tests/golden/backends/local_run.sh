#!/bin/sh
export NOTE='it'"'"'s here'
export PYTHONPATH=ROOT"${PYTHONPATH:+:$PYTHONPATH}"
exec PYTHON -P -m launcher.training /CWD/results/job/recipe.yaml
