# axolotl's keys, besides those in common.yaml. ../table.py explains the table.
name: axolotl
recognized_by: [base_model]

defaults:
  technique: sft
  tuning: full
  sequence_len: 512
  excess_length_strategy: drop
  num_epochs: 1
  lr_scheduler: cosine
  recipes.training.min_learning_rate_ratio: 0
  seed: 42

keys:
  "":
    # The model.
    base_model: recipes.model.name_or_path
    revision_of_model|model_revision: recipes.model.revision
    base_model_config|tokenizer_config: {convert: same_as_the_model}
    model_type|type_of_model: {only: ["*ForCausalLM", "*ForConditionalGeneration"]}
    tokenizer_type|tokenizer_use_fast|tokenizer_use_mistral_common|tokenizer_save_jinja_files: {unused: loading}
    processor_type|cls_model_config|is_*_derived_model|experimental_skip_move_to_device|gptq: {unused: loading}
    image_size|image_resize_algorithm: {unused: image_size, see: recipes.data.image_max_tokens}
    qlora_sharded_model_loading|lora_on_cpu|lora_fan_in_fan_out|embeddings_skip_upcast: {unused: loading}
    resize_token_embeddings_to_32x|mean_resizing_embeddings|hf_use_auth_token|strict: {unused: loading}
    peft_autocast_adapter_dtype|freeze_mm_modules|quantize_moe_experts: {unused: loading}
    model_quantization_config: {only: [Mxfp4Config]}
    model_quantization_config_kwargs.dequantize: {only: [true]}
    float32: {to: recipes.model.dtype, values: {true: float32, false: null}}
    bfloat16: {unused: bfloat16 is the default on a GPU, see: recipes.model.dtype}
    float16: {values: {false: null}, unused: fp16, see: recipes.model.dtype}

    # The chat template and tokens.
    chat_template:
      values: {tokenizer_default: null, jinja: null}
      convert: templates:chat_template
      see: recipes.model.chat_template
    chat_template_jinja: recipes.model.chat_template
    chat_template_kwargs: {to: recipes.model.chat_template_kwargs, convert: template_variables}
    default_system_message: recipes.data.system_prompt
    tokens|special_tokens.additional_special_tokens: recipes.model.special_tokens
    special_tokens.pad_token: {unused: examples are packed without padding}
    special_tokens.eos_token: {convert: "templates:eos_token", see: recipes.model.chat_template}
    special_tokens.bos_token|special_tokens.unk_token|eot_tokens: {unused: template}
    fix_untrained_tokens: {unused: chat tokens that were never trained are detected}

    # The method.
    adapter: {to: tuning, choices: {lora: [lora], qlora: [qlora]}, instead: "add tuning=lora, qlora, dora or full"}
    load_in_4bit: {to: tuning, choices: {qlora: [true], null: [false]}}
    load_in_8bit: {only: [false], see: tuning, instead: "add tuning=qlora for 4 bits, or tuning=lora for 16"}
    peft_use_dora: {to: tuning, choices: {dora: [true], null: [false]}}
    lora_r: recipes.tuning.rank
    lora_target_modules: {to: recipes.tuning.target_modules, convert: "axolotl:target_modules"}
    lora_target_linear: {to: recipes.tuning.target_modules, values: {true: [all-linear], false: null}}
    lora_target_parameters: {only: [], see: recipes.tuning.target_modules}
    lora_modules_to_save: recipes.tuning.modules_to_save
    lora_model_dir: recipes.model.adapter
    merge_lora: recipes.exp_manager.merge
    peft_use_rslora:
      only: [false]
      see: recipes.tuning.alpha
      instead: set recipes.tuning.alpha to lora_alpha times the square root of the rank
    peft_init_lora_weights: {only: [true]}
    bnb_config_kwargs.bnb_4bit_quant_type: {only: [nf4]}
    bnb_config_kwargs.bnb_4bit_use_double_quant: {only: [true]}
    bnb_config_kwargs.bnb_4bit_compute_dtype|bnb_config_kwargs.bnb_4bit_quant_storage: {unused: loading}
    rl: {to: technique, convert: "axolotl:technique"}
    rl_beta|dpo_beta: recipes.technique.beta
    rpo_alpha: recipes.technique.sft_weight
    dpo_loss_type: {to: recipes.technique.loss, choices: {sigmoid: [sigmoid], ipo: [ipo]}}
    dpo_label_smoothing: {only: [0], see: recipes.technique.label_smoothing}
    trl: {only: [], instead: "remove the section, and give its settings as keys of recipes.technique"}
    vllm|orpo_alpha|cpo_alpha: {unused: switched_off}

    # The data.
    datasets|pretraining_dataset: {to: recipes.data.train, convert: "axolotl:datasets"}
    test_datasets: {to: recipes.data.val, convert: "axolotl:datasets"}
    val_set_size: {to: recipes.data.val_fraction, convert: val_fraction}
    sequence_len: recipes.data.max_length
    excess_length_strategy: {to: recipes.data.overlong, choices: {drop: [drop], truncate: [truncate]}}
    curriculum_sampling: {to: recipes.training.shuffle, choices: {false: [true], null: [false]}}
    train_on_inputs: {only: [false], instead: "remove the key, or write the examples as raw text, which is all trained"}
    dataset_exact_deduplication: {only: [false], instead: "remove the key, and the duplicates that `hyperlaunch data` counts"}
    dataset_shard_num|dataset_shard_idx|min_sample_len: {only: []}
    dataset_prepared_path|dataset_processes|dataset_keep_in_memory|skip_prepare_dataset: {unused: data}
    num_dataset_shards_to_save|shuffle_merged_datasets|shuffle_before_merging_datasets: {unused: data}
    pretrain_multipack_*|streaming_multipack_buffer_size|pretraining_sample_concatenation: {unused: data}
    push_dataset_to_hub: {unused: upload}

    # The steps.
    num_epochs: recipes.training.epochs
    micro_batch_size:
      convert: batch_factor
      see: recipes.training.global_batch_size
      instead: multiply the batch size per GPU, the accumulation steps and the GPUs into that key
    batch_size: {only: [], see: recipes.training.global_batch_size}
    sample_packing: {convert: packing}
    context_parallel_size|sequence_parallel_degree: {to: recipes.trainer.context_parallel, convert: context_parallel}
    tensor_parallel_size: {convert: batch_divisor}
    ray_num_workers: {convert: gpu_count, see: recipes.trainer.devices}
    cosine_min_lr_ratio: {to: recipes.training.min_learning_rate_ratio, convert: cosine_floor}

    # Trackers.
    use_tensorboard: recipes.exp_manager.tensorboard
    mlflow_tracking_uri: recipes.exp_manager.mlflow
    mlflow_experiment_name: recipes.exp_manager.mlflow_experiment
    mlflow_run_name: recipes.exp_manager.mlflow_run_name
    use_mlflow|hf_mlflow_log_artifacts: {unused: the server's address turns MLflow on, see: recipes.exp_manager.mlflow}
    wandb_project: recipes.exp_manager.wandb
    wandb_entity: recipes.exp_manager.wandb_entity
    wandb_name: recipes.exp_manager.wandb_run_name
    wandb_mode: env_vars.WANDB_MODE
    use_wandb: {unused: the project's name turns W&B on, see: recipes.exp_manager.wandb}
    wandb_*: {unused: "W&B gets the config and the metrics, in one run across restarts", see: recipes.exp_manager.wandb}
    use_comet|comet_*|trackio_*|use_otel_metrics|otel_*: {values: {false: null}, unused: trackers}
    include_tkps|profiler_steps|profiler_steps_start|loss_watchdog_threshold|loss_watchdog_patience: {unused: logging}
    evals_per_epoch: {unused: validation, see: recipes.training.val_steps}
    eval_sample_packing|eval_batch_size|eval_sequence_len|eval_table_*|eval_max_new_tokens: {unused: validation}
    do_causal_lm_eval|eval_causal_lm_metrics|do_bench_eval|bench_dataset|bench_split: {unused: validation}
    generate_samples|num_generation_samples|generation_max_new_tokens|generation_temperature: {unused: generation}
    saves_per_epoch: {unused: checkpoints, see: recipes.exp_manager.save_steps}
    save_first_step|auto_resume_from_checkpoints|dynamic_checkpoint|merge_method: {unused: checkpoints}

    # Speed and memory.
    plugins: {only: ["*.LigerPlugin", "*.CutCrossEntropyPlugin", "*.KernelsPlugin", "*.KDPlugin"], instead: remove the others}
    flash_attention|xformers_attention|sdp_attention|flex_attention|eager_attention|sage_attention: {unused: speed}
    flash_attn_*|flex_attn_compile_kwargs|flash_optimum|gemma4_hybrid_attn_impl|experts_implementation: {unused: speed}
    lora_*_kernel|unsloth_*|use_kernels|cut_cross_entropy|chunked_cross_entropy*|tiled_mlp_*|gc_steps: {unused: speed}
    tiled_mlp: {to: recipes.training.tiled_mlp, convert: on_or_auto}
    activation_offloading: {to: recipes.training.activation_offload, convert: on_or_auto}
    layer_offloading|deepcompile|llama4_linearized_experts|batch_flattening: {unused: speed}
    precompute_ref_log_probs|dpo_use_liger_kernel|dpo_padding_free|dpo_use_logits_to_keep: {unused: speed}
    pad_to_sequence_len|pad_to_multiple_of|sample_packing_*|multipack_real_batches: {unused: parallelism}
    fsdp_version|fsdp_final_state_dict_type|dp_shard_size|dp_replicate_size|heads_k_stride: {unused: parallelism}
    ring_attn_func|ddp|device_map|world_size|max_memory|gpu_memory_limit: {unused: parallelism}
    use_ray|ray_run_name|resources_per_worker: {unused: parallelism}

    # Methods that we lack.
    reward_model|process_reward_model|dpo_use_weighting|s2_attention|scaling_softmax|use_pose|use_eaft: {only: [false]}
    reinit_weights|shrink_embeddings|lr_quadratic_warmup|relora: {only: [false]}
    kd_trainer:  # It learns from the top log-probabilities that a dataset or a server gives, and names no teacher.
      only: [false]
      instead: distill over the whole vocabulary with technique=distill and recipes.technique.teacher
      see: recipes.technique.teacher
    kd_*: {unused: switched_off}
    cosine_constant_lr_ratio|noisy_embedding_alpha: {only: [0]}
    early_stopping_patience: {to: recipes.training.early_stopping_patience, values: {0: null}}
    unfrozen_parameters|peft|peft_layers_*|peft_layer_replication|peft_trainable_token_indices: {only: []}
    qat|quantization|relora_*|jagged_restart_*|lisa_*|lr_groups|embedding_lr|embedding_lr_scale: {only: []}
    overrides_of_model_config.rope_scaling|model_config.rope_scaling: {to: recipes.model.rope_scaling, convert: rope_scaling}
    added_tokens_overrides|overrides_of_model_config.*|model_config.*|trainer_cls|adam_beta3|adam_epsilon2: {only: []}
    max_prompt_len|dpo_loss_weights|num_labels|lr_div_factor: {only: []}

# An entry of `datasets`, `test_datasets` or `pretraining_dataset`.
dataset_keys:
  "":
    path: path
    data_files: data_files
    name: subset
    split: split
    revision: revision
    type:
      to: kind
      choices:
        chat: [chat_template, chat_template.default, chat_template.argilla_chat]
        text: [completion, pretrain]
        own_prompt: [alpaca, sharegpt, "*.intel", "*.icr", "*.prompt_pairs", "*.ultra", "*.argilla_chat"]
      instead: convert the data to a format in docs/guides/data-formats.md
    field|text_column: columns.text
    field_messages: columns.messages
    field_chosen|type.field_chosen: columns.chosen
    field_rejected|type.field_rejected: columns.rejected
    type.field_instruction|type.field_prompt: columns.prompt
    type.field_input: context
    type.field_output: columns.completion
    type.system_prompt: recipes.data.system_prompt
    chat_template_jinja: recipes.model.chat_template
    chat_template|conversation: {values: {tokenizer_default: null, jinja: null}, convert: "templates:chat_template"}
    ds_type|trust_remote_code|preprocess_shards|template_thinking_key: {unused: data}
    split_thinking:
      only: [false]
      instead: remove the key, since <think> tags are always read. Replace <reasoning> and <|begin_of_thought|> with them
    type.format|type.no_input_format|type.*_format:
      only: ["{instruction}", "{instruction} {input}", "{system}", "{prompt}", "{chosen}", "{rejected}"]
      instead: put the formatted text in the data
    type.field_system|field_system: {only: [system, system_prompt], instead: rename the column}
    field_tools: {only: [tools, functions], instead: rename the column}
    field_thinking: {only: [reasoning_content, thinking, reasoning], instead: rename the field}
    message_field_role|message_property_mappings.role: {only: [role, from, type], instead: rename the field}
    message_field_content|message_property_mappings.content: {only: [content, value, text], instead: rename the field}
    message_field_training: {only: [train, training, trainable, loss, weight, loss_weight], instead: rename the field}
    roles.user|field_human: {only: [user, human, prompter], instead: rename the role}
    roles.assistant|field_model: {only: [assistant, gpt, model, bot], instead: rename the role}
    roles.system: {only: [system, developer], instead: rename the role}
    roles.tool: {only: [tool, function, observation, ipython], instead: rename the role}
    roles_to_train: {only: [assistant, gpt], refuses_empty: true}
    train_on_eos|train_on_eot: {only: [turn]}
    drop_system_message: {only: [false]}
    shards|shards_idx|skip|input_transform|message_field_training_detail|logprobs_field: {only: []}
