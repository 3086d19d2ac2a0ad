# @package recipes
tuning:
  method: full
training:
  learning_rate: 1.0e-5
