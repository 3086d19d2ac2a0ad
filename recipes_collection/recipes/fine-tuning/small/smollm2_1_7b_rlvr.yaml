# @package _global_
# Train SmolLM2 1.7B with GRPO and LoRA on questions whose answer is a number.
# Hardware: 1 x g5.2xlarge (one A10G, 24 GB).
defaults:
  - override /model: smollm2_1_7b_instruct
  - override /technique: rlvr
  - override /tuning: lora

instance_type: g5.2xlarge
recipes:
  technique:
    rewards: [gsm8k]
    max_new_tokens: 512
  data:
    max_length: 1536
    system_prompt: "Work it out step by step, and end with a line of the form: #### NUMBER"
