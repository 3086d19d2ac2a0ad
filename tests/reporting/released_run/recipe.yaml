format_version: 1
recipes:
  run:
    name: released
    name_prefix: null
    seed: 0
    fresh_at: null
  model:
    name_or_path: /home/me/m
    adapter: null
    hf_access_token: null
    dtype: auto
    chat_template: null
    trust_remote_code: false
  tuning:
    method: lora
    rank: 16
    alpha: 32.0
    dropout: 0.0
    target_modules:
    - all-linear
  technique:
    name: sft
  data:
    train: /home/me/c.jsonl
    val: null
    val_fraction: 0.1
    max_length: 2048
    overlong: truncate
    max_lost: 0.5
    limit: null
    system_prompt: null
    columns:
      prompt: null
      completion: null
      chosen: null
      rejected: null
      text: null
      messages: null
  training:
    global_batch_size: 16
    learning_rate: 0.0002
    epochs: 1.0
    max_steps: 4
    shuffle: true
    schedule: cosine
    warmup_ratio: 0.03
    warmup_steps: null
    min_learning_rate_ratio: 0.1
    optimizer: adamw
    adam_beta1: 0.9
    adam_beta2: 0.999
    adam_epsilon: 1.0e-08
    weight_decay: 0.0
    max_grad_norm: 1.0
    router_aux_loss: false
    micro_batch_tokens: auto
    activation_checkpointing: auto
    cpu_offload: auto
    val_steps: null
    max_skipped_steps: 3
  trainer:
    num_nodes: 1
    devices: auto
    strategy: auto
    shard_size: auto
    timeout_minutes: 30.0
  exp_manager:
    exp_dir: null
    checkpoint_dir: null
    save_steps: 0
    save_minutes: 10.0
    keep_checkpoints: 2
    merge: false
    show_sample: false
  elastic_policy:
    is_elastic: false
    min_nodes: 1
    max_nodes: null
    max_restarts: 20
cluster:
  type: local
instance_type: null
hardware:
  gpu: null
  gpu_count: null
  gpu_memory_mib: null
  bf16_tflops: null
  vcpus: null
  host_ram_gib: null
  efa_interfaces: null
  usd_per_hour: 3600.0
container: null
base_results_dir: /home/me/results
env_vars: {}
