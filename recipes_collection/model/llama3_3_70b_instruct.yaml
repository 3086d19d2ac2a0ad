# @package recipes.model
name_or_path: meta-llama/Llama-3.3-70B-Instruct
