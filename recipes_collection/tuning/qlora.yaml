# @package recipes.tuning
method: qlora
