# @package recipes.model
name_or_path: tiiuae/Falcon3-7B-Instruct
