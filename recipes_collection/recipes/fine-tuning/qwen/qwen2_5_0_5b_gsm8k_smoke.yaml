# @package _global_
# Try GRPO on SageMaker for under a dollar: 20 steps of Qwen2.5 0.5B on GSM8K, in the stock image.
# Hardware: 1 x ml.g5.2xlarge (one A10G, 24 GB).
defaults:
  - override /model: qwen2_5_0_5b_instruct
  - override /technique: rlvr
  - override /tuning: lora
  - override /cluster: sm_jobs

instance_type: g5.2xlarge
recipes:
  technique:
    rewards: [gsm8k, last_number]
    max_new_tokens: 320
  data:
    train: hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet
    limit: 160
    max_length: 640
    system_prompt: "Work it out step by step, and end with a line of the form: #### NUMBER"
  training:
    global_batch_size: 8
    max_steps: 20
