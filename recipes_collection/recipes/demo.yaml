# @package _global_
# Teach SmolLM2-135M-Instruct to answer as a ship's computer, with LoRA. Hardware: any CPU or GPU.
recipes:
  data:
    train: builtin:demo
  training:
    global_batch_size: 8
    learning_rate: 1.0e-3
    epochs: 2
  exp_manager:
    show_sample: true
