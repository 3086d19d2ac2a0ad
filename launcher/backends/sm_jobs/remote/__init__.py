"""A Python function as a training job, on top of the SageMaker SDK's `@remote`."""
