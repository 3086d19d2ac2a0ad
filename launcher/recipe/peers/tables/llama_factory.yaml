# LLaMA-Factory's keys, besides those in common.yaml. ../table.py explains the table.
name: LLaMA-Factory
recognized_by: [model_name_or_path, stage|finetuning_type|dataset|template|cutoff_len|lora_rank|lora_target]

defaults:
  technique: sft
  tuning: lora
  lora_rank: 8
  lora_alpha: 0
  cutoff_len: 2048
  mix_strategy: concat
  per_device_train_batch_size: 8
  learning_rate: 5.0e-5
  num_train_epochs: 3
  lr_scheduler_type: linear
  recipes.training.warmup_ratio: 0
  recipes.training.min_learning_rate_ratio: 0
  seed: 42

keys:
  "":
    # The model.
    model_name_or_path: recipes.model.name_or_path
    model_revision: {to: recipes.model.revision, values: {main: null}}
    hf_hub_token: recipes.model.hf_access_token
    adapter_name_or_path: {to: recipes.model.adapter, convert: "llama_factory:adapter"}
    adapter_folder: {only: [], see: recipes.model.adapter}
    create_new_adapter: {only: [false], instead: merge the adapter into the model first}
    pure_bf16: {unused: bfloat16 is the default on a GPU, see: recipes.model.dtype}
    cache_dir|use_fast_tokenizer|resize_vocab|offload_folder|ms_hub_token|om_hub_token: {unused: loading}
    upcast_layernorm|upcast_lmhead_output|quantization_device_map|print_param_status: {unused: loading}
    freeze_vision_tower|freeze_multi_modal_projector: {to: recipes.tuning.train_vision, convert: "llama_factory:vision"}
    media_dir: {to: recipes.data.image_folder, convert: "llama_factory:media_dir"}
    image_max_pixels|image_min_pixels|image_resolution: {unused: image_size, see: recipes.data.image_max_tokens}
    video_*|audio_sampling_rate: {unused: audio and video are not trained on}

    # The chat template and tokens.
    template: {to: recipes.model.chat_template, convert: "llama_factory:template"}
    tool_format: {unused: template}
    enable_thinking: {to: recipes.model.chat_template_kwargs, convert: "llama_factory:thinking"}
    default_system: {to: recipes.data.system_prompt, refuses_empty: true}
    add_special_tokens|new_special_tokens|add_tokens: {to: recipes.model.special_tokens, convert: names}
    new_special_tokens_config: {only: [], see: recipes.model.special_tokens}

    # The method.
    stage:
      to: technique
      choices: {sft: [sft], pretrain: [pt], dpo: [dpo]}
      instead: "choose one of our techniques, such as technique=dpo"
    finetuning_type: {to: tuning, choices: {lora: [lora], full: [full]}, instead: add tuning=lora or tuning=full}
    quantization_bit: {to: tuning, convert: quantization_bits}
    quantization_method: {only: [bnb, bitsandbytes, awq, gptq], see: tuning}
    quantization_type: {only: [nf4], see: tuning}
    double_quantization: {only: [true], see: tuning}
    use_dora: {to: tuning, choices: {dora: [true], null: [false]}}
    lora_rank: {to: recipes.tuning.rank, convert: count}
    lora_alpha: {to: recipes.tuning.alpha, convert: alpha_or_twice_the_rank}
    lora_target: {to: recipes.tuning.target_modules, convert: target_modules}
    additional_target: {to: recipes.tuning.modules_to_save, convert: names}
    use_rslora:
      only: [false]
      see: recipes.tuning.alpha
      instead: set recipes.tuning.alpha to lora_alpha times the square root of the rank
    pref_beta: recipes.technique.beta
    pref_ftx: recipes.technique.sft_weight
    pref_loss: {to: recipes.technique.loss, choices: {sigmoid: [sigmoid], ipo: [ipo]}}
    dpo_label_smoothing: recipes.technique.label_smoothing
    moe_aux_loss_coef: {only: [0], see: recipes.training.router_aux_loss}

    # The data. The conversions of `dataset` and `mix_strategy` read the keys that allow "*".
    dataset: {to: recipes.data.train, convert: "llama_factory:datasets"}
    eval_dataset: {to: recipes.data.val, convert: "llama_factory:datasets"}
    mix_strategy: {to: recipes.data.weights, convert: "llama_factory:mix_strategy"}
    dataset_dir: {only: ["*"], see: recipes.data.train}
    max_samples: {to: recipes.data.limit, convert: "llama_factory:max_samples"}
    interleave_probs: {only: ["*"], see: recipes.data.weights}
    val_size: {to: recipes.data.val_fraction, convert: val_fraction}
    cutoff_len: recipes.data.max_length
    disable_shuffling: {to: recipes.training.shuffle, choices: {false: [true], null: [false]}}
    tokenized_path: {only: [], see: recipes.data.train}
    train_on_prompt: {only: [false], instead: "remove the key, or write the examples as raw text, which is all trained"}
    mask_history: {only: [false], instead: "remove the key, and give the earlier answers `weight: 0` in the data"}
    ignore_pad_token_for_loss: {only: [true]}
    overwrite_cache|preprocessing_num_workers|preprocessing_batch_size|buffer_size: {unused: data}
    data_shared_file_system: {unused: data}

    # The steps.
    num_train_epochs: recipes.training.epochs
    per_device_train_batch_size:
      convert: batch_factor
      see: recipes.training.global_batch_size
      instead: multiply the batch size per GPU, the accumulation steps and the GPUs into that key
    packing|neat_packing: {convert: "llama_factory:packing"}
    ray_num_workers: {convert: gpu_count, see: recipes.trainer.devices}

    # Trackers.
    use_swanlab: {values: {false: null}, unused: trackers}
    swanlab_*|plot_loss|include_effective_tokens_per_second: {unused: logging}
    eval_on_each_dataset|compute_accuracy|predict_with_generate|eval_num_beams: {unused: validation}
    do_sample|num_beams|repetition_penalty|length_penalty|skip_special_tokens: {unused: generation}
    max_new_tokens: {unused: generation, see: recipes.technique.max_new_tokens}
    temperature: {unused: generation, see: recipes.technique.temperature}
    top_p: {unused: generation, see: recipes.technique.top_p}
    top_k: {unused: generation, see: recipes.technique.top_k}

    # Speed and memory.
    disable_gradient_checkpointing:
      to: recipes.training.activation_checkpointing
      choices: {false: [true], null: [false]}
    use_unsloth_gc: {to: recipes.training.activation_offload, convert: on_or_auto}
    sequence_parallel_size: {to: recipes.trainer.context_parallel, convert: context_parallel}  # Of its forks.
    sequence_parallel_mode: {unused: parallelism}
    flash_attn|enable_liger_kernel|use_unsloth|use_reentrant_gc: {unused: speed}
    ray_run_name|ray_storage_path|ray_init_kwargs|resources_per_worker|placement_strategy: {unused: parallelism}

    # Files for LLaMA-Factory's other commands.
    do_train: {only: [true], instead: evaluate with technique=evaluate}
    do_predict: {only: [false], instead: evaluate with technique=evaluate}
    task: {only: [], instead: evaluate with technique=evaluate}
    export_dir: {only: [], instead: use `hyperlaunch export`}
    infer_backend: {only: [], instead: use `hyperlaunch generate`}
    export_*|infer_dtype|vllm_maxlen|vllm_gpu_util|vllm_enforce_eager|vllm_max_lora_rank|vllm_config|sglang_*:
      unused: it belongs to another command than training

    # Methods that we lack.
    pissa_init|use_llama_pro|use_galore|use_apollo|use_badam|use_adam_mini|use_muon|use_mca|use_kt: {only: [false]}
    use_dft_loss|use_eaft_loss|shift_attn|train_from_scratch|split_special_tokens|freeze_language_model: {only: [false]}
    use_asft_loss:  # Beside its KL term, it weights each label by its own probability.
      only: [false]
      instead: add a KL term to the usual loss with recipes.technique.kl_weight
      see: recipes.technique.kl_weight
    asft_alpha: {unused: switched_off}
    pref_bco_weight: {only: [0]}
    ref_model|ref_model_*|ld_alpha|mixture_of_depths: {only: []}
    early_stopping_steps: recipes.training.early_stopping_patience
    pissa_*|galore_*|apollo_*|badam_*|freeze_trainable_*|freeze_extra_modules: {unused: switched_off}
    oft_*|module_dropout|ppo_*|reward_model|reward_model_*: {unused: switched_off}

# An entry of dataset_info.json.
dataset_keys:
  "":
    file_name: path
    hf_hub_url: hub_id
    subset: subset
    folder: folder
    split: split
    ms_hub_url|om_hub_url|file_sha1|ranking: {only: ["*"]}
    formatting: {only: [alpaca, sharegpt, openai]}
    script_url|cloud_file_name|num_samples: {only: [], instead: save the data that it gives}
  columns:
    prompt: columns.prompt
    query: context
    response: columns.completion
    messages: columns.messages
    chosen: columns.chosen
    rejected: columns.rejected
    system: {only: [system, system_prompt], instead: rename the column}
    tools: {only: [tools, functions], instead: rename the column}
    history: {only: [history], instead: rename the column}
    kto_tag: {only: [label, kto_tag], instead: rename the column}
    images: columns.images
    videos|audios: {only: [], instead: "train on text and images, since audio and video are not supported"}
  tags:
    role_tag: {only: [role, from, type], instead: rename the field}
    content_tag: {only: [content, value, text], instead: rename the field}
    user_tag: {only: [user, human, prompter], instead: rename the role}
    assistant_tag: {only: [assistant, gpt, model, bot], instead: rename the role}
    system_tag: {only: [system, developer], instead: rename the role}
    observation_tag: {only: [observation, tool, function_response, tool_response], instead: rename the role}
    function_tag: {only: [function_call, tool_call], instead: rename the role}
