# @package recipes.model
name_or_path: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16
