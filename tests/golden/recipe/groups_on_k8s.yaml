recipes:
  run:
    name: null
    name_prefix: null
    seed: 0
    fresh_at: null
    inputs: {}
    extends:
      checkpoint: null
      fingerprint: null
      inputs: {}
  model:
    name_or_path: Qwen/Qwen3-8B
    revision: null
    pinned: null
    adapter: null
    allow_other_base: false
    hf_access_token: null
    dtype: auto
    chat_template: null
    chat_template_kwargs: {}
    special_tokens: []
    rope_scaling: null
    trust_remote_code: false
  tuning:
    method: full
    rank: 16
    alpha: 32.0
    dropout: 0.0
    target_modules:
    - all-linear
    modules_to_save: []
    train_untrained_tokens: true
    train_vision: none
  technique:
    name: pretrain
  data:
    train: /data/a
    weights: null
    val: null
    val_fraction: 0.0
    max_length: 2048
    overlong: truncate
    max_lost: 0.5
    limit: null
    system_prompt: null
    inherit_system_prompt: true
    encoding: null
    ignore_columns: []
    columns:
      prompt: null
      completion: null
      chosen: null
      rejected: null
      text: null
      messages: null
      images: null
    image_max_tokens: null
    image_folder: null
    allow_image_urls: false
  training:
    global_batch_size: 64
    learning_rate: 2.0e-05
    epochs: 1.0
    max_steps: null
    shuffle: true
    image_group_size: auto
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
    fp8: false
    micro_batch_tokens: auto
    activation_checkpointing: auto
    tiled_mlp: auto
    activation_offload: auto
    share_prefixes: true
    compile: false
    self_check: auto
    disabled_optimizations: []
    cpu_offload: auto
    val_steps: null
    val_at_start: true
    early_stopping_patience: null
    early_stopping_threshold: 0.0
    callbacks: []
    max_skipped_steps: 3
  evaluation:
    at_end: auto
    data: null
    held_out_by: null
    sample: null
    metrics: []
    base: auto
    confidence: 0.95
    max_new_tokens: null
    temperature: 0.0
    top_p: 1.0
    top_k: 0
    batch_size: auto
    reward_pattern: null
    timeout_seconds: 60.0
    benchmarks: []
    benchmark_dir: null
    shots: null
    benchmark_chat: false
    judge: null
    answers: null
    base_answers: null
    copy_to: null
  trainer:
    num_nodes: 1
    devices: auto
    strategy: auto
    shard_size: auto
    context_parallel: auto
    context_parallel_fallback: false
    timeout_minutes: 30.0
  exp_manager:
    tensorboard: false
    mlflow: null
    mlflow_experiment: hyperlaunch
    mlflow_run_name: null
    mlflow_run_id: null
    wandb: null
    wandb_entity: null
    wandb_run_name: null
    exp_dir: null
    checkpoint_dir: null
    save_steps: 0
    save_minutes: 10.0
    keep_checkpoints: 2
    keep_best: auto
    best_metric: null
    greater_is_better: auto
    merge: false
    show_sample: false
  elastic_policy:
    is_elastic: false
    min_nodes: 1
    max_nodes: null
    max_restarts: 20
  checkpointless:
    enabled: false
    hang_seconds: 60.0
    max_recoveries: 20
    warm_spare: true
  diloco:
    replicas: 2
    inner_steps: 50
    outer_learning_rate: 0.7
    outer_momentum: 0.9
    store: null
    wait_minutes: 10.0
    replica: null
    run: null
cluster:
  pip_packages: []
  nccl_socket_ifname: ^lo,docker,veth
  type: k8s
  namespace: default
  kube_context: null
  use_hyperpod_pytorch_job: false
  pullPolicy: Always
  image_pull_secrets: []
  restartPolicy: auto
  max_restarts: 5
  auto_resume: false
  cleanPodPolicy: null
  persistent_volume_claims: []
  volumes: []
  resources:
    requests: {}
    limits: {}
  shm_size: null
  security_context:
    runAsUser: null
    runAsGroup: null
    runAsNonRoot: null
    fsGroup: null
    fsGroupChangePolicy: null
    supplementalGroups: []
    seccompProfile:
      type: null
      localhostProfile: null
    capabilities:
      add: null
      drop: []
    allowPrivilegeEscalation: null
    privileged: null
    readOnlyRootFilesystem: null
  label_selector:
    required: {}
    preferred: {}
    weights: []
  tolerations: []
  custom_labels: {}
  annotations: {}
  service_account_name: null
  priority_class_name: null
  queue_name: null
  hostNetwork: false
instance_type: null
hardware:
  gpu: null
  gpu_count: null
  gpu_memory_mib: null
  bf16_tflops: null
  vcpus: null
  host_ram_gib: null
  efa_interfaces: null
  usd_per_hour: null
container: null
base_results_dir: /results
env_vars: {}
dry_run: false
launch_json: false
force: false
fresh: false
