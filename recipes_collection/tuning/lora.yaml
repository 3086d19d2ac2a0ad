# @package recipes.tuning
method: lora
