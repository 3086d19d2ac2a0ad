# @package recipes.model
name_or_path: tiiuae/Falcon3-3B-Instruct
