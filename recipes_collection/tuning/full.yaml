# @package recipes.tuning
method: full
