# @package _global_
# Train SmolLM2 1.7B with GRPO and LoRA, judged by GPT-OSS 120B on Bedrock.
# Hardware: 1 x g5.2xlarge (one A10G, 24 GB).
defaults:
  - override /model: smollm2_1_7b_instruct
  - override /technique: rlaif
  - override /tuning: lora

instance_type: g5.2xlarge
recipes:
  technique:
    max_new_tokens: 512
    judge:
      model: bedrock/openai.gpt-oss-120b-1:0
      rubric: builtin:helpfulness
  data:
    max_length: 2560
