"""Files in the layout of AWS's verl recipes.

The keys, and the ways in which they overlap, are those of aws/sagemaker-hyperpod-recipes in
recipes_collection/recipes/fine-tuning/ at 3a4e7ca (verl 0.5 and 0.7), b7d919b (DPO) and bc70e66 (Megatron).
"""

import pytest
import yaml

from launcher.recipe.keys import deep_merge, flatten

CONFIG = "recipes.training_config"
CORRECTION = f"{CONFIG}.algorithm.rollout_correction"
COMMON = """
run: {model_type: verl, name: ours, results_dir: "${base_results_dir}/${.name}"}
trainer: {num_nodes: 1}
training_config:
  data: {train_files: null, custom_cls: {name: null, path: null}, use_shm: false}
  mlflow: {run_id: '', tracking_uri: ''}
  trainer: {default_local_dir: /opt/ml/model, nnodes: 1, resume_mode: resume_path, resume_from_path: '',
    total_training_steps: null, merge_lora_on_final_save: true, logger: [console, mlflow], project_name: p}
"""
SFT = """
data: {messages_key: messages, max_length: 4096, train_batch_size: 64, train_val_split_ratio: 1.0, truncation: right}
engine: {_target_: verl.workers.config.FSDPEngineConfig, seed: 42, dtype: bfloat16, wrap_policy: {min_num_params: 0}}
model: {path: Qwen/Qwen3-8B, lora_rank: 32, lora_alpha: 64, target_modules: all-linear, override_config: {}}
optim: {lr: 2e-4, betas: [0.9, 0.95], clip_grad: 1.0, lr_scheduler_type: cosine, warmup_style: null, optimizer: AdamW,
  lr_warmup_steps: -1, lr_warmup_steps_ratio: 0.0, min_lr_ratio: 0.0, weight_decay: 0.001, total_training_steps: -1,
  override_optimizer_config: null}
profiler: {tool_config: {nsys: {discrete: "${oc.select:recipes.training_config.global_profiler.discrete}"}}}
trainer: {total_epochs: 1}
trainer_callbacks: [{_target_: metering_callback.MeteringCallback, output_path: /opt/ml/metering}]
"""
GRPO = """
actor_rollout_ref:
  actor:
    {clip_ratio: 0.2, use_kl_loss: true, kl_loss_coef: 0.001, kl_loss_type: low_var_kl, entropy_coeff: 0, ppo_epochs: 1,
     loss_agg_mode: token-mean, ppo_mini_batch_size: 32, grad_clip: 1.0, policy_loss: {loss_mode: vanilla},
     optim: {lr: 1e-5, warmup_style: constant, lr_warmup_steps_ratio: 0.0, weight_decay: 0.01}}
  model: {path: Qwen/Qwen3-8B, lora_rank: 32, lora_alpha: 64}
  ref: {strategy: "${recipes.training_config.actor_rollout_ref.actor.strategy}"}
  rollout: {n: 8, top_k: -1, top_p: 1, prompt_length: 512, response_length: 1024, multi_turn: {enable: false}}
algorithm: {adv_estimator: grpo, norm_adv_by_std_in_grpo: true, use_kl_in_reward: false, kl_ctrl: {kl_coef: 0.001}}
critic: {enable: null, optim: {lr: 0.5}, model: {path: other/model, lora_rank: 0}}
custom_reward_function: {name: '', path: ''}
data: {max_prompt_length: 512, max_response_length: 1024, train_batch_size: 128, train_val_split_ratio: 0.9,
  shuffle: false, split_seed: 42, truncation: error, reward_fn_key: data_source}
reward_model: {enable: false, model: {path: other/model}}
trainer: {total_epochs: 2, custom_rollout: {name: None, path: None}, early_stopping: {enable: false, patience: 4}}
"""
JUDGE = """
reward_model:
  reward_kwargs:
    reward_fn_name: llmj
    kwargs: {model_id: bedrock/a, llmj_prompt_template_path: /opt/ml/code/verl/cot.jinja, range: [0.0, 1.0],
      sampling_params: {max_completion_tokens: 99, temperature: 0.0, top_p: 0.9, reasoning_effort: null}}
"""


@pytest.fixture
def show(cli, tmp_path):
    """Write a file from parts of `training_config`, and show it."""

    def show(*parts, overrides=()):
        content = yaml.safe_load(COMMON)
        for part in parts:
            content = deep_merge(content, {"training_config": yaml.safe_load(part)})
        (tmp_path / "ours.yaml").write_text(yaml.safe_dump(content))
        return cli("show", "--json", "recipes=ours.yaml", *overrides)

    return show


def assert_has(result, expected):
    assert result.status == 0, result.err
    settings = flatten(result.json()["recipes"])
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([SFT], {"technique.name": "sft", "run.seed": 42, "training.adam_beta2": 0.95, "exp_manager.exp_dir": None}),
        (
            [SFT, "{trainer: {beta: 0.01, loss_type: sigmoid, reference_free: false}, model: {lora_dropout: 0.05}}"],
            {"technique.name": "dpo", "technique.beta": 0.01, "tuning.dropout": 0.05},
        ),
        (
            [GRPO],
            {"technique.name": "rlvr", "data.max_length": 1536, "training.learning_rate": 1e-5, "tuning.rank": 32}
            | {"training.schedule": "constant", "training.shuffle": False, "training.early_stopping_patience": None},
        ),
        (
            [GRPO, JUDGE],
            {
                "technique.name": "rlaif",
                "technique.judge.rubric": "builtin:reasoning",
                "technique.judge.max_tokens": 99,
            },
        ),
        ([SFT, "model: {lora_rank: 0}"], {"tuning.method": "full"}),
        ([SFT, "data: {seed: 7}"], {"run.seed": 7}),
        ([SFT, "trainer: {nnodes: 4}"], {"trainer.num_nodes": 1}),
        ([SFT, "trainer: {default_local_dir: /fsx/out}"], {"exp_manager.exp_dir": "/fsx/out"}),
        ([SFT, "model: {lora: {rank: 128, alpha: 256}}"], {"tuning.rank": 128, "tuning.alpha": 256}),
        ([SFT, "model: {lora: {rank: 0, alpha: 16}}"], {"tuning.method": "lora", "tuning.alpha": 64}),
        ([SFT, "model: {target_modules: '.*q_proj.*|.*v_proj.*'}"], {"tuning.target_modules": ["q_proj", "v_proj"]}),
        (
            [SFT, "model: {target_modules: '.*q_proj.*|.*down_proj.*', exclude_modules: '.*visual.*|.*experts.*'}"],
            {"tuning.target_modules": ["q_proj", "mlp.down_proj"]},
        ),
        (
            [SFT, "model: {target_modules: [q_proj], target_parameters: [experts.gate_up_proj]}"],
            {"tuning.target_modules": ["q_proj", "gate_up_proj"]},
        ),
        ([SFT, "optim: {lr_decay_style: linear, lr_scheduler_type: null}"], {"training.schedule": "linear"}),
        (
            [SFT, "data: {apply_chat_template_kwargs: {enable_thinking: false}}"],
            {"model.chat_template_kwargs.enable_thinking": False},
        ),
        (
            [GRPO, "data: {max_response_length: '${recipes.training_config.data.max_prompt_length}'}"],
            {"technique.max_new_tokens": 512, "data.max_length": 1024},
        ),
        ([GRPO, "actor_rollout_ref: {actor: {use_kl_loss: false}}"], {"technique.beta": 0}),
        (
            [
                GRPO,
                "data: {chat_template_kwargs: {reasoning_effort: low}}",
                "actor_rollout_ref: {model: {attn_implementation: eager}}",
            ],
            {"model.chat_template_kwargs.reasoning_effort": "low"},
        ),
        ([GRPO, "algorithm: {norm_adv_by_std_in_grpo: false}"], {"technique.scale_rewards": False}),
    ],
)
def test_a_file_sets_our_keys(show, parts, expected):
    assert_has(show(*parts), expected)


@pytest.mark.parametrize(
    ("part", "name"),
    [(SFT, "qwen-0_7_0/verl-sft-qwen-3-8b-lora"), (GRPO, "qwen/verl-grpo-rlvr-qwen-3-8b-lora")],
    ids=["sft", "grpo"],
)
def test_a_file_loads_like_its_name(show, cli, part, name):
    show(part)
    assert cli("diff", f"fine-tuning/{name}", "ours.yaml", "--json").json() == {
        "recipes.run.name_prefix": [None, "ours"],
        "instance_type": ["p5.48xlarge", None],
    }


def test_overrides_win_over_the_file(show):
    overrides = [
        "model=qwen3_4b",
        f"{CONFIG}.data.max_response_length=8",
        f"{CONFIG}.trainer.early_stopping.enable=true",
    ]
    result = show(GRPO, "actor_rollout_ref: {model: {tokenizer_path: Qwen/Qwen3-8B}}", overrides=overrides)
    expected = {"model.name_or_path": "Qwen/Qwen3-4B", "data.max_length": 520, "training.early_stopping_patience": 4}
    assert_has(result, expected)


def test_a_switch_holds_whether_it_comes_before_its_number_or_after(show):
    off, on, number = (
        f"{CONFIG}.actor_rollout_ref.actor.{each}"
        for each in ("use_kl_loss=false", "use_kl_loss=true", "kl_loss_coef=0.01")
    )
    for overrides, beta in (([off], 0), ([off, number], 0), ([number, off], 0), ([number], 0.01)):
        assert_has(show(GRPO, overrides=overrides), {"technique.beta": beta})
    is_off = "actor_rollout_ref: {actor: {use_kl_loss: false}}"
    assert_has(show(GRPO, is_off, overrides=[on]), {"technique.beta": 0.001})


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        ([SFT, "trainer: {nnodes: 4}"], "trainer.nnodes=4"),
        ([SFT, "engine: {override_transformer_config: {hidden_dropout: 0.1}}"], "hidden_dropout=0.1"),
        ([GRPO, "reward_model: {overlong_buffer: {enable: true}}"], "overlong_buffer.enable=true"),
        ([GRPO, "actor_rollout_ref: {rollout: {prompt_length: 77}}"], "prompt_length=77"),
        ([GRPO, "algorithm: {rollout_correction: {rollout_rs: token}}"], "rollout_rs=token"),
        ([GRPO, "algorithm: {rollout_correction: {rollout_is_batch_normalize: true}}"], "normalize=true"),
        ([GRPO, "algorithm: {rollout_correction: {rollout_is: token, rollout_is_threshold: '0.5_5'}}"], "=0.5_5"),
    ],
)
def test_a_setting_that_is_not_carried_over_is_reported(show, parts, text):
    assert text in show(*parts).err.partition("are not carried over")[2]


@pytest.mark.parametrize(
    ("section", "overrides", "correction", "cap"),
    [
        ("{rollout_is: null, rollout_is_threshold: 2.0}", [], "auto", 3),
        ("{rollout_is: sequence}", [], "sequence_truncate", 2),
        ("{rollout_is: token, rollout_is_threshold: 4}", [], "token_truncate", 4),
        ("{rollout_is: token, rollout_is_threshold: '0.5_5.0'}", [], "token_mask", 5),
        ("{rollout_is: token, rollout_is_threshold: 4}", [f"{CORRECTION}.rollout_is_threshold=6"], "token_truncate", 6),
        ("{rollout_is: token}", [f"{CORRECTION}.rollout_is=null"], "auto", 3),
        ("{rollout_is: token}", ["cluster=serverless"], "auto", 3),
    ],
)
def test_rollout_correction_is_carried_over(show, section, overrides, correction, cap):
    result = show(GRPO, f"algorithm: {{rollout_correction: {section}}}", overrides=overrides)
    assert_has(result, {"technique.importance_correction": correction, "technique.importance_cap": cap})


def test_the_rollout_keys_size_vllm(show):
    assert_has(show(GRPO), {"technique.vllm": "auto", "technique.vllm_memory_share": "auto"})
    keys = "{name: vllm, tensor_model_parallel_size: 2, gpu_memory_utilization: 0.6, free_cache_engine: true}"
    sized = f"actor_rollout_ref: {{rollout: {keys}}}"
    expected = {"vllm": "auto", "vllm_tensor_parallel": 2, "vllm_memory_share": 0.6, "vllm_sleep": True}
    assert_has(show(GRPO, sized), {f"technique.{key}": value for key, value in expected.items()})
    assert_has(show(GRPO, "actor_rollout_ref: {rollout: {name: hf}}"), {"technique.vllm": "none"})
    whole_gpu = "actor_rollout_ref: {rollout: {gpu_memory_utilization: 1.0}}"
    assert_has(show(GRPO, whole_gpu), {"technique.vllm_memory_share": "auto"})
    for_the_service = ["cluster=serverless", f"{CONFIG}.actor_rollout_ref.rollout.tensor_model_parallel_size=4"]
    assert_has(
        show(GRPO, sized, overrides=for_the_service),
        {"technique.vllm": "none", "technique.vllm_tensor_parallel": "auto"},
    )


def test_what_can_change_the_result_is_reported_apart_from_what_cannot(show):
    extra = "{data: {max_response_length: 4096}, actor_rollout_ref: {actor: {clip_ratio_high: 0.28}}}"
    unused, differences = show(GRPO, extra).err.splitlines()
    assert "no effect" in unused and "critic.*" in unused and "clip_ratio_high" in unused and " lr," not in unused
    for text in ("ppo_mini_batch_size=32", "response_length=1024", "gsm8k"):
        assert text in differences and text not in unused
    assert "gsm8k" not in show(GRPO, overrides=["recipes.technique.rewards=[math]"]).err
    assert "truncation=left" in show(SFT, "data: {truncation: left}").err
    assert "can change the result" not in show(SFT).err


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ("algorithm: {adv_estimator: gae}", "only grpo"),
        ("distillation: {enabled: true, nnodes: 1}", "technique=distill"),
        ("critic: {enable: true}", "critic.enable"),
        ("reward_model: {enable: true}", "judge.reward_model"),
        ("data: {custom_cls: {path: mine.py}}", "prepare the data"),
        ("actor_rollout_ref: {actor: {entropy_coeff: 0.01}}", "entropy_coeff"),
        ("actor_rollout_ref: {actor: {optim: {override_optimizer_config: {maximize: true}}}}", "maximize"),
        ("actor_rollout_ref: {rollout: {multi_turn: {enable: true}}}", "technique=mtrl"),
        ("actor_rollout_ref: {model: {target_modules: 'layers.[0-3].*'}}", "recipes.tuning.target_modules"),
        ("data: {max_prompt_lenght: 1}", f"Did you mean {CONFIG}.data.max_prompt_length?"),
        ("data: {max_prompt_length: '${recipes.training_config.data.max_prompt_length}'}", "should be a number"),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused(show, part, expected):
    result = show(GRPO, part)
    assert result.status == 2 and result.err.count("\n") == 1 and expected in result.err
