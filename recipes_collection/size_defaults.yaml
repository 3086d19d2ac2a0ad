# The values of recipes.training keys that nothing else sets. Each list has one value for each size of model, which is
# read from the model's name: under 0.4 billion parameters, under 4, under 35, and larger.
# A technique that is not listed takes the values of the first one that trains on the same kind of data.
size_limits_billions: [0.4, 4, 35]
billions_if_unknown: 8
training:
  sft: &supervised
    adapters: {learning_rate: [1.0e-3, 2.0e-4, 2.0e-4, 1.0e-4], global_batch_size: [16, 16, 16, 32]}
    full: {learning_rate: [1.0e-4, 2.0e-5, 1.0e-5, 5.0e-6], global_batch_size: [16, 32, 32, 64]}
  pretrain:
    adapters: {learning_rate: [5.0e-4, 2.0e-4, 1.0e-4, 1.0e-4], global_batch_size: [16, 32, 32, 64]}
    full: {learning_rate: [1.0e-4, 5.0e-5, 2.0e-5, 1.0e-5], global_batch_size: [16, 64, 64, 128]}
  dpo:
    adapters: {learning_rate: [1.0e-4, 2.0e-5, 1.0e-5, 5.0e-6], global_batch_size: [16, 16, 16, 32]}
    full: {learning_rate: [1.0e-5, 1.0e-6, 5.0e-7, 5.0e-7], global_batch_size: [16, 32, 32, 64]}
  rlvr: &reinforcement
    adapters: {learning_rate: [1.0e-4, 2.0e-5, 1.0e-5, 1.0e-5], global_batch_size: [8, 16, 32, 32]}
    full: {learning_rate: [1.0e-5, 1.0e-6, 1.0e-6, 1.0e-6], global_batch_size: [8, 16, 32, 32]}
  rlaif: *reinforcement
  mtrl: *reinforcement
  distill: *supervised
