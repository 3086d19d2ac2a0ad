# @package _global_
# Fine-tune SmolVLM 256M with LoRA on conversations with pictures (docs/guides/images.md).
# Hardware: 1 x g5.2xlarge (one A10G, 24 GB).
defaults:
  - override /model: smolvlm_256m_instruct
  - override /technique: sft
  - override /tuning: lora

instance_type: g5.2xlarge
recipes:
  data:
    max_length: 2048
    image_max_tokens: 320  # Four tiles, and one of the whole picture.
