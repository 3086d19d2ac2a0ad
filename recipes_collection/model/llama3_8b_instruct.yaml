# @package recipes.model
name_or_path: meta-llama/Meta-Llama-3-8B-Instruct
