"""DiLoCo: separate jobs train one model, and meet only in a folder or on S3."""
