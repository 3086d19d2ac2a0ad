# @package _global_
# Align Nemotron 3 Nano 30B to preference pairs with DPO and LoRA.
# Hardware: 1 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: nemotron3_nano_30b_a3b
  - override /technique: dpo
  - override /tuning: lora

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 4096
