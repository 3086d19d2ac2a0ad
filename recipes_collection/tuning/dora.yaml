# @package recipes.tuning
method: dora
