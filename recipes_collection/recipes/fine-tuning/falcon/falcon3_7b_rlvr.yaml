# @package _global_
# Train Falcon3 7B with GRPO and LoRA on questions whose answer is a number.
# Hardware: 1 x g6e.12xlarge (4 L40S, 48 GB each).
defaults:
  - override /model: falcon3_7b_instruct
  - override /technique: rlvr
  - override /tuning: lora

instance_type: g6e.12xlarge
recipes:
  technique:
    rewards: [gsm8k]
    max_new_tokens: 1024
  data:
    max_length: 2048
    system_prompt: "Work it out step by step, and end with a line of the form: #### NUMBER"
