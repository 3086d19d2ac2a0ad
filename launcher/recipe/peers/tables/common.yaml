# What all the tables share. ../table.py explains them.

# Why a key has no effect.
reasons:
  image_size: the model's own processor sizes the pictures, within recipes.data.image_max_tokens
  label: it is only a label
  parallelism: the planner chooses the sharding and the micro-batches
  speed: the job chooses its own kernels and memory savings
  data: the data is detected, tokenized and cached without it
  loading: the model is loaded without it
  logging: metrics go to metrics.jsonl at every step
  validation: the validation loss is computed after each epoch, or every recipes.training.val_steps
  checkpoints: checkpoints are saved by time, and the same command continues a run
  generation: training generates no text with it
  switched_off: it belongs to a method that is not supported

# Reasons that the warning spells out, because the run differs from the other trainer's.
notes:
  template: the model's own chat template and special tokens are used, unless recipes.model.chat_template gives another
  outputs: outputs go to the run folder, unless recipes.exp_manager.exp_dir gives another
  trackers: the only trackers are TensorBoard, W&B and MLflow, whose server is recipes.exp_manager.mlflow
  upload: nothing is uploaded to the Hub
  fp16: a GPU computes in bfloat16, not float16
  streaming: the data is downloaded and tokenized in full, not streamed
  deepspeed_not_read: the DeepSpeed config was not found, so it is assumed to set only the sharding

# The trainers' names for a model's own chat template, in letters and digits only. The first regular expression that is
# found in the model's name, or in a folder's model_type and vocab_size, decides. Any other model must have the
# template's first word in its name.
templates_by_model:
  deepseekr1: [deepseekr1, deepseek3, deepseekv3]
  deepseek: [deepseek*]
  hermes|smollm: [chatml, smollm*]
  qwen3: [qwen*, chatml]
  qwen|qwq: [qwen, qwen2*, chatml]
  llava: [llava*]
  codellama|llama2|llama32000: [llama2*]
  llama3|mllama|llama128256: [llama3*, mllama]
  mistral|mixtral|ministral|pixtral|codestral|devstral|magistral: [mistral*, ministral*, pixtral]
  gemma4: [gemma4*]
  gemma3: [gemma, gemma3*]
  gemma: [gemma, gemma2]
  phi3: [phi, phi3*, phi4*, phismall]  # Also Phi-4's model_type.
  cohere|commandr|commanda: [cohere, aya, commanda*]
  vicuna|alpaca: []  # Their tokenizers have no template.
templates_by_eos_token: {<|im_end|>: chatml, <|eot_id|>: llama3, <end_of_turn>: gemma}

# transformers' TrainingArguments and other names that the trainers have in common.
keys:
  "":
    learning_rate: recipes.training.learning_rate
    max_steps: {to: recipes.training.max_steps, values: {-1: null, 0: null}}
    gradient_accumulation_steps:
      convert: batch_factor
      see: recipes.training.global_batch_size
      instead: multiply the batch size per GPU, the accumulation steps and the GPUs into that key
    warmup_ratio: {to: recipes.training.warmup_ratio, convert: warmup_ratio}
    warmup_steps: {to: recipes.training.warmup_steps, convert: warmup_steps}
    lr_scheduler|lr_scheduler_type: {to: recipes.training.schedule, convert: schedule}
    lr_scheduler_kwargs.min_lr_rate: {to: recipes.training.min_learning_rate_ratio, convert: cosine_floor}
    lr_scheduler_kwargs.min_lr: {to: recipes.training.min_learning_rate_ratio, convert: ratio_to_learning_rate}
    lr_scheduler_kwargs: {only: [], see: recipes.training.min_learning_rate_ratio}
    optim|optimizer:
      to: recipes.training.optimizer
      choices:
        adamw: [adamw, adamw_torch, adamw_torch_fused, adamw_hf, adamw_apex_fused, paged_adamw_32bit]
        adamw_8bit: [adamw_8bit, adamw_bnb_8bit, adamw_torch_8bit, ao_adamw_8bit, paged_adamw_8bit]
      instead: set recipes.training.optimizer to adamw or adamw_8bit
    adam_beta1: recipes.training.adam_beta1
    adam_beta2: recipes.training.adam_beta2
    adam_epsilon: recipes.training.adam_epsilon
    weight_decay: recipes.training.weight_decay
    max_grad_norm: recipes.training.max_grad_norm
    seed: recipes.run.seed
    lora_alpha: recipes.tuning.alpha
    lora_dropout: recipes.tuning.dropout
    trust_remote_code: recipes.model.trust_remote_code
    bf16: {to: recipes.model.dtype, convert: mixed_precision}
    fp16: {values: {false: null}, unused: fp16, see: recipes.model.dtype}
    gradient_checkpointing:
      to: recipes.training.activation_checkpointing
      values: {offload: true, offload_disk: true, unsloth: true}
    torch_compile: {to: recipes.training.compile, values: {auto: null}}
    eval_steps: {to: recipes.training.val_steps, convert: step_interval}
    save_steps: {to: recipes.exp_manager.save_steps, convert: step_interval}
    save_total_limit: {to: recipes.exp_manager.keep_checkpoints, values: {0: null, -1: null}}
    report_to: {convert: report_to, see: recipes.exp_manager.tensorboard}
    deepspeed: {convert: deepspeed, see: recipes.trainer.strategy}

    output_dir: {unused: outputs, see: recipes.exp_manager.exp_dir}
    run_name: {convert: run_name, see: recipes.run.name}
    streaming: {values: {false: null}, unused: streaming}
    push_to_hub|hub_model_id: {values: {false: null}, unused: upload}
    hub_strategy|hub_revision|hub_private_repo|hub_always_push|hub_token: {unused: nothing is uploaded to the Hub}
    fsdp|fsdp_config: {unused: parallelism, see: recipes.trainer.strategy}
    ddp_timeout: {unused: parallelism, see: recipes.trainer.timeout_minutes}
    ddp_*|local_rank|accelerator_config|auto_find_batch_size|per_device_eval_batch_size: {unused: parallelism}
    activation_checkpointing: {unused: parallelism, see: recipes.training.activation_checkpointing}
    gradient_checkpointing_kwargs|activation_checkpointing_kwargs|group_by_length: {unused: parallelism}
    average_tokens_across_devices: {unused: the loss is always averaged over the whole step}
    tf32|torch_compile_backend|torch_compile_mode|torch_empty_cache_steps|attn_implementation: {unused: speed}
    use_liger_kernel|liger_*|use_cache|low_cpu_mem_usage: {unused: speed}
    dataloader_num_workers|dataloader_pin_memory|dataloader_prefetch_factor: {unused: data}
    dataloader_persistent_workers|remove_unused_columns|dataset_num_proc: {unused: data}
    logging_*|log_level|log_level_replica|log_on_each_node|disable_tqdm|debug|skip_memory_metrics: {unused: logging}
    include_num_input_tokens_seen|include_tokens_per_second: {unused: logging}
    eval_strategy|evaluation_strategy: {unused: validation, see: recipes.training.val_steps}
    eval_on_start: recipes.training.val_at_start
    do_eval|eval_delay|eval_accumulation_steps|bf16_full_eval|fp16_full_eval: {unused: validation}
    load_best_model_at_end: {to: recipes.exp_manager.keep_best, values: {false: null}}
    metric_for_best_model: {to: recipes.exp_manager.best_metric, convert: best_metric}
    greater_is_better: recipes.exp_manager.greater_is_better
    prediction_loss_only|batch_eval_metrics: {unused: validation}
    save_strategy: {unused: checkpoints, see: recipes.exp_manager.save_steps}
    save_only_model|save_safetensors|save_on_each_node: {unused: checkpoints}
    overwrite_output_dir: {unused: checkpoints, see: fresh}
    loraplus_lr_embedding|simpo_gamma|kto_*: {unused: switched_off}

    resume_from_checkpoint:
      only: [false, true]
      instead: remove the key, and give the checkpoint as recipes.model.adapter or as the model
    dataloader_drop_last: {only: [false]}
    fp8: recipes.training.fp8
    neftune_noise_alpha|label_smoothing_factor: {only: [0]}
    loraplus_lr_ratio: {only: [1]}
    optim_args|optim_target_modules|data_seed: {only: []}
    rope_scaling: {to: recipes.model.rope_scaling, convert: rope_scaling}
