# @package _global_
# Fine-tune Llama 3.1 8B with QLoRA on examples of up to 400,000 tokens, on one GPU (docs/guides/long-context.md).
# Hardware: 1 x p5.4xlarge (1 H100, 80 GB).
defaults:
  - override /model: llama3_1_8b_instruct
  - override /technique: sft
  - override /tuning: qlora

instance_type: p5.4xlarge
recipes:
  model:
    rope_scaling: {rope_type: auto}  # The model's own window is 131,072 tokens.
  data:
    max_length: 400000
  training:
    global_batch_size: 4
