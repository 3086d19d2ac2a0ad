"""Kubernetes: a Helm chart for a PyTorchJob or a HyperPodPyTorchJob."""
