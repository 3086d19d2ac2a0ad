# @package recipes.model
name_or_path: meta-llama/Llama-3.2-11B-Vision-Instruct
