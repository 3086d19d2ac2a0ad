# @package recipes.model
name_or_path: infly/OpenCoder-8B-Instruct
