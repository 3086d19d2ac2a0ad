"""SageMaker's serverless model customization."""
