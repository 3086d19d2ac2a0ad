"""Amazon Nova, which trains only inside AWS's images: on training jobs, and on EKS."""
