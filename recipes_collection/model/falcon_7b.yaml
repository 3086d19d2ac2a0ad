# @package recipes.model
name_or_path: tiiuae/falcon-7b
