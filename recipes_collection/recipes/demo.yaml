# @package _global_
# Teach SmolLM2-135M-Instruct to answer as a ship's computer, with LoRA.
# Hardware: any CPU or GPU.
recipes:
  data:
    train: builtin:demo
  training:
    global_batch_size: 8
    epochs: 2
  exp_manager:
    show_sample: true
