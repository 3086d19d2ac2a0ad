# An image with the job's packages already installed, so that a job starts without pip. build.sh builds and pushes it.
# It holds none of the launcher's code, which travels with each job.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

COPY requirements.txt /tmp/requirements.txt
# The constraint makes pip fail rather than replace the image's torch.
RUN python3 -c "from importlib.metadata import version; print('torch==' + version('torch'))" > /tmp/constraints.txt \
    && PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir \
        --constraint /tmp/constraints.txt --requirement /tmp/requirements.txt \
    && python3 -c "import peft, transformers" \
    && rm /tmp/requirements.txt /tmp/constraints.txt
