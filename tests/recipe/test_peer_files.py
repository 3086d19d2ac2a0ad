import json
import re
from pkgutil import resolve_name

import pytest
import yaml

from launcher.api import Run
from launcher.backends.bundle import package_files
from launcher.planning.model.lookup import model_catalog
from launcher.recipe.compose import load
from launcher.recipe.composition.overrides import Override
from launcher.recipe.keys import differences, get_key
from launcher.recipe.peers.table import tables
from launcher.recipe.saved import read_saved
from launcher.support.errors import Refusal
from tests.support.environment import ROOT

pytestmark = pytest.mark.slow
AXOLOTL = {
    "base_model": "acme/otter-7b",
    "datasets": [{"path": "/fsx/chats.jsonl", "type": "chat_template"}],
    "adapter": "lora",
    "lora_r": 4,
    "lora_alpha": 12,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "learning_rate": 3e-4,
}
FACTORY = {"model_name_or_path": "acme/otter-7b", "dataset": "tides"}
DATASET_INFO = {
    "tides": {"file_name": "tides.json"},
    "knots": {"file_name": "knots.jsonl", "columns": {"prompt": "instruction", "query": "input", "response": "output"}},
    "tickets": {"file_name": "tickets.csv", "columns": {"prompt": "ask", "response": "reply"}},
    "letters": {"file_name": "letters.csv", "columns": {"prompt": "sent", "response": "received"}},
    "hinted": {"file_name": "hinted.csv", "columns": {"prompt": "ask", "query": "hint", "response": "reply"}},
    "pairs": {
        "hf_hub_url": "acme/pairs",
        "subset": "en",
        "ranking": True,
        "formatting": "sharegpt",
        "columns": {"messages": "dialog", "chosen": "good", "rejected": "bad"},
        "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"},
    },
    "held_out": {"hf_hub_url": "acme/chats", "split": "test_sft"},
    "swapped": {"file_name": "a.json", "formatting": "sharegpt", "tags": {"user_tag": "gpt"}},
    "photos": {"file_name": "tides.json", "formatting": "sharegpt", "columns": {"images": "shots"}},
    "clips": {"file_name": "a.json", "columns": {"videos": "videos"}},
    "both": {"file_name": "both.jsonl"},
    "shared": {"file_name": "both.jsonl", "formatting": "sharegpt", "tags": {"role_tag": "type"}},
    "queried": {"file_name": "both.jsonl", "columns": {"query": "input", "response": "output", "kto_tag": "kto_tag"}},
    "sampled": {"file_name": "tides.json", "num_samples": 2},
}
OWN_TEMPLATE = "recipes.model.chat_template=null"
DETECT = "recipes.data.columns={}"
OTHER_DATA = "recipes.data.train=/a"
ONE_GPU = "recipes.trainer.devices=1"
BATCH = "recipes.training.global_batch_size"
CHAT_NOTE = "Whatever the file says, rows may also use these columns: chosen, rejected, system, tools."
CHAT_WARNING = f"warning: peer.yaml (axolotl): {CHAT_NOTE}\n"
RECORD = {"instruction": "When is high tide?", "input": "", "output": "At noon."}


@pytest.fixture(autouse=True)
def data_folder(write):
    write("data/dataset_info.json", json.dumps(DATASET_INFO))
    write("data/tides.json", json.dumps([RECORD] * 3))
    write("data/knots.jsonl", f"{json.dumps(RECORD)}\n\n" * 5)


@pytest.fixture
def peer(write):
    """Writes a file with changes in YAML's flow style, and returns the override that names it."""

    def write_file(base, changes=""):
        write("peer.yaml", yaml.safe_dump(base | yaml.safe_load(f"{{{changes}}}")))
        return "recipes=peer.yaml"

    return write_file


@pytest.fixture
def translated(peer):
    """Returns the recipe for a file with changes, on one GPU."""
    return lambda base, changes="", *overrides: recipe(peer(base, changes), ONE_GPU, *overrides)


@pytest.fixture
def show(cli, peer):
    return lambda base, changes: cli("show", peer(base, changes), ONE_GPU)


def recipe(*overrides):
    return load(overrides, check_files=False).recipes.model_dump(mode="json")


def cases(axolotl, factory):
    return [(base, *case) for base, table in ((AXOLOTL, axolotl), (FACTORY, factory)) for case in table.items()]


def assert_has(found, expected):
    assert {key: get_key(found, key) for key in expected} == expected


def test_absent_keys_take_llama_factorys_defaults(translated, tmp_path):
    from transformers import TrainingArguments as Theirs

    expected = {
        "tuning.method": "lora",
        "tuning.rank": 8,
        "tuning.alpha": 16,
        "data.train": str(tmp_path / "data/tides.json"),
        "data.max_length": 2048,
        "run.seed": Theirs.seed,
        "training.global_batch_size": Theirs.per_device_train_batch_size * Theirs.gradient_accumulation_steps,
        "training.learning_rate": Theirs.learning_rate,
        "training.epochs": Theirs.num_train_epochs,
        "training.schedule": Theirs.lr_scheduler_type,
        "training.warmup_ratio": Theirs.warmup_steps,
        "training.min_learning_rate_ratio": 0,
        "training.weight_decay": Theirs.weight_decay,
        "training.max_grad_norm": Theirs.max_grad_norm,
        "training.adam_beta2": Theirs.adam_beta2,
    }
    assert_has(translated(FACTORY), expected)


def test_llama_factorys_keys_for_pictures_apply_only_to_data_with_pictures(translated, tmp_path):
    expected = {
        "data.columns.images": "shots",
        "data.image_folder": str(tmp_path / "data"),
        "tuning.train_vision": "none",
    }
    assert_has(translated(FACTORY, "dataset: photos"), expected)
    keys = "media_dir: /media, freeze_multi_modal_projector: false"
    expected = {"data.image_folder": "/media", "tuning.train_vision": "projector"}
    assert_has(translated(FACTORY, f"dataset: photos, {keys}"), expected)
    assert_has(
        translated(FACTORY, f"dataset: photos, {keys}, freeze_vision_tower: false"), {"tuning.train_vision": "all"}
    )
    assert_has(translated(FACTORY, keys), {"data.image_folder": None, "tuning.train_vision": "none"})


def test_absent_keys_take_axolotls_defaults(translated):
    expected = {
        "tuning.method": "full",
        "data.max_length": 512,
        "data.overlong": "drop",
        "run.seed": 42,
        "training.global_batch_size": 1,
        "training.schedule": "cosine",
        "training.min_learning_rate_ratio": 0,
    }
    assert_has(translated({"base_model": "acme/otter-7b"}), expected)


# Changes to a file, each with all the keys of ours that it changes.
AXOLOTL_SETS = {
    "adapter: qlora, load_in_4bit: true, load_in_8bit: false": {"tuning.method": "qlora"},
    "load_in_4bit: true": {"tuning.method": "qlora"},
    "peft_use_dora: 'yes'": {"tuning.method": "dora"},
    "adapter: null, new_key: null": {"tuning.method": "full"},
    "lora_target_linear: true, lora_target_modules: [q_proj, lm_head], lora_modules_to_save: [norm]": {
        "tuning.target_modules": ["all-linear", "lm_head"],
        "tuning.modules_to_save": ["norm"],
    },
    "special_tokens: {pad_token: <p>, additional_special_tokens: [<a>]}, tokens: [<b>, <a>]": {
        "model.special_tokens": ["<a>", "<b>"]
    },
    "chat_template_jinja: '${{ x }}', chat_template_kwargs: {enable_thinking: false}": {
        "model.chat_template": "${{ x }}",
        "model.chat_template_kwargs.enable_thinking": False,
    },
    "rl: ipo, rl_beta: 0.3": (
        {"technique.name": "dpo", "technique.loss": "ipo", "technique.beta": 0.3}
        | {"data.columns.chosen": "chosen", "data.columns.rejected": "rejected"}
    ),
    "rl_beta: 0.3, max_steps: -1, eval_steps: 0.25": {},
    "cosine_min_lr_ratio: 0.2": {"training.min_learning_rate_ratio": 0.2},
    "lr_scheduler: linear, cosine_min_lr_ratio: 0.2": {"training.schedule": "linear"},
    "lr_scheduler: constant, warmup_steps: 9": {"training.schedule": "constant", "training.warmup_ratio": 0},
    "lr_scheduler: constant_with_warmup, warmup_steps: 9": {
        "training.schedule": "constant",
        "training.warmup_steps": 9,
    },
    "optimizer: paged_adamw_8bit, bf16: false, fp16: true": {"training.optimizer": "adamw_8bit"},
    "bf16: false": {"model.dtype": "float32"},
    "use_tensorboard: true, mlflow_tracking_uri: 'http://127.0.0.1:9'": {
        "exp_manager.tensorboard": True,
        "exp_manager.mlflow": "http://127.0.0.1:9",
    },
    "datasets: [{path: acme/chats, split: 'train[:50]', field_messages: turns}]": {
        "data.train": "acme/chats",
        "data.limit": 50,
        "data.columns.messages": "turns",
    },
    "datasets: [{path: json, data_files: [/a.json, /b.json]}, {path: acme/c, revision: v2, data_files: d.csv}]": {
        "data.train": ["/a.json", "/b.json", "hf://datasets/acme/c@v2/d.csv"],
        "data.columns.messages": None,
    },
    "datasets: &both [{path: /v.csv, type: {field_instruction: q, field_output: a}}], test_datasets: *both": (
        {"data.train": "/v.csv", "data.val": "/v.csv", "data.columns.messages": None}
        | {"data.columns.prompt": "q", "data.columns.completion": "a"}
    ),
    "datasets: [{path: /fsx/chats.jsonl, type: completion}]": {
        "data.columns.text": "text",
        "data.columns.messages": None,
    },
    "datasets: [{path: a/b, name: default, type: chat_template}]": {"data.train": "a/b"},
    "test_datasets: [{path: a/b, name: default, revision: refs/convert/parquet, split: test, "
    "type: chat_template, message_field_training: trainable}]": {
        "data.val": "hf://datasets/a/b@refs/convert/parquet/default/**/test/*"
    },
    "eval_strategy: no, eval_steps: 5, save_strategy: epoch, save_steps: 5": {},
    "eval_strategy: steps, eval_steps: 5, save_strategy: 'no'": {"training.val_steps": 5},
    "sample_packing: true, max_steps: 7, datasets: [{path: /fsx/chats.jsonl, type: completion, field: body}]": (
        {"technique.name": "pretrain", "training.max_steps": 7}
        | {"technique.kl_data_ratio": None, "technique.kl_max_length": None}  # Only SFT has them.
        | {"data.columns.text": "body", "data.columns.messages": None}
    ),
    "wandb_project: bots, wandb_entity: acme, wandb_name: a, wandb_mode: offline, wandb_watch: all": {
        "exp_manager.wandb": "bots",
        "exp_manager.wandb_entity": "acme",
        "exp_manager.wandb_run_name": "a",
    },
}
FACTORY_SETS = {
    "lora_rank: 64": {"tuning.rank": 64, "tuning.alpha": 128},
    "quantization_bit: 4, lora_alpha: 5": {"tuning.method": "qlora", "tuning.alpha": 5},
    "lora_target: 'q_proj, v_proj', additional_target: 'embed_tokens,lm_head', add_special_tokens: '<a>,<b>'": {
        "tuning.target_modules": ["q_proj", "v_proj"],
        "tuning.modules_to_save": ["embed_tokens", "lm_head"],
        "model.special_tokens": ["<a>", "<b>"],
    },
    "model_name_or_path: Qwen/Qwen3-8B, template: qwen3_nothink": {
        "model.name_or_path": "Qwen/Qwen3-8B",
        "model.chat_template_kwargs.enable_thinking": False,
    },
    "warmup_steps: 0, warmup_ratio: 0.1": {"training.warmup_ratio": 0.1},
    "lr_scheduler_type: cosine_with_min_lr, lr_scheduler_kwargs: {min_lr: 1.0e-5}": {
        "training.schedule": "cosine",
        "training.min_learning_rate_ratio": 0.2,
    },
    "report_to: [wandb, tensorboard]": {"exp_manager.tensorboard": True, "exp_manager.wandb": "huggingface"},
    "report_to: wandb, run_name: a": {"exp_manager.wandb": "huggingface", "exp_manager.wandb_run_name": "a"},
    "max_samples: 2, disable_shuffling: true": {"data.limit": 2, "training.shuffle": False},
    "eval_dataset: held_out": {"data.val": "hf://datasets/acme/chats/**/test_sft[-.]*"},
    "dataset_dir: ONLINE, dataset: acme/chats": {"data.train": "acme/chats"},
}


@pytest.mark.parametrize(("base", "changes", "expected"), cases(AXOLOTL_SETS, FACTORY_SETS))
def test_a_key_sets_ours(translated, base, changes, expected):
    changed = differences(translated(base), translated(base, changes))
    if expected.get("technique.name") == "dpo":
        changed = {key: values for key, values in changed.items() if values[1]}  # Not the technique's other keys.
    assert {key: new for key, (_, new) in changed.items()} == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ("dataset: 'tides,knots', max_samples: 5", {"data.limit": None, "data.columns.prompt": "instruction"}),
        ("dataset: 'tides,knots', max_samples: 4", {"data.limit": 3 + 4}),
        ("dataset: 'tides,shared'", {"data.columns.prompt": None, "data.columns.messages": None}),
        ("dataset: [tides, tickets]", {"data.columns.prompt": "ask", "data.columns.completion": "reply"}),
        ("dataset: 'tides,knots', mix_strategy: interleave_over", {"data.weights": [1, 1]}),
        (
            "dataset: 'tides,knots', mix_strategy: interleave_over, interleave_probs: '0.75,0.25'",
            {"data.weights": [0.75, 0.25]},
        ),
        ("dataset: tickets, stage: pt", {"data.columns.text": "ask", "data.columns.completion": None}),
        (
            "dataset: pairs, stage: dpo, pref_beta: 0.2, pref_ftx: 0.5",
            {
                "data.train": "hf://datasets/acme/pairs/en",
                "data.columns.messages": "dialog",
                "data.columns.rejected": "bad",
                "technique.beta": 0.2,
                "technique.sft_weight": 0.5,
            },
        ),
    ],
)
def test_dataset_names_resolve_through_dataset_info(translated, changes, expected):
    assert_has(translated(FACTORY, changes), expected)


# Changes to a file, each with how its refusal starts, and the override that lifts it.
AXOLOTL_REFUSALS = {
    "load_in_8bit: true": ("load_in_8bit", "tuning=qlora"),
    "load_in_4bit: true, peft_use_dora: true": ("peft_use_dora", "tuning=dora"),
    "optimizer: lion_8bit": ("optimizer", "recipes.training.optimizer=adamw"),
    "lr_scheduler: one_cycle": ("lr_scheduler", "recipes.training.schedule=linear"),
    "peft_use_rslora: true": ("peft_use_rslora", "recipes.tuning.alpha=24"),
    "lora_target_modules: '.*attn.*'": ("lora_target_modules", "recipes.tuning.target_modules=q_proj"),
    "val_set_size: 100": ("val_set_size", "recipes.data.val_fraction=0.1"),
    "sample_packing: true, max_steps: 9": ("sample_packing", f"{BATCH}=64"),
    "datasets: [{path: a/b, split: 'train[:5%]'}]": ("datasets.0.split", "recipes.data.limit=null"),
    "datasets: [{path: a/b, type: my.code}]": ("datasets.0.type", OTHER_DATA),
    "datasets: [{path: a/b, roles_to_train: [user]}]": ("datasets.0.roles", OTHER_DATA),
    "datasets: [{path: a/b, roles_to_train: []}]": ("datasets.0.roles", OTHER_DATA),
    "datasets: [{path: a/b, split_thinking: true}]": ("datasets.0.split_th", OTHER_DATA),
    "test_datasets: [{path: a/b, field_messages: turns}]": ("datasets: its", DETECT),
    "datasets: [{path: a/b, type: completion}, {path: a/c, type: alpaca}]": ("datasets: its", DETECT),
    "datasets: [{path: a/b, chat_template: chatml}]": ("datasets.0.chat", OWN_TEMPLATE),
    "base_model: Qwen/Qwen3-8B, chat_template: llama3": ("chat_template", OWN_TEMPLATE),
    "base_model: Qwen/Qwen3-8B, special_tokens: {eos_token: <|eot_id|>}": ("special_tok", OWN_TEMPLATE),
    "datasets: [a/b]": ("datasets.0", None),
    "kd_trainer: true, kd_alpha: 0.9, plugins: [axolotl.integrations.kd.KDPlugin]": ("kd_trainer: ", None),
    "rl: kto": ("rl", "technique=sft"),
    "train_on_inputs: true": ("train_on_inputs", None),
    "neftune_noise_alpha: 5": ("neftune_noise_alpha", None),
    "plugins: [my.Plugin]": ("plugins", None),
    "tokenizer_config: acme/other": ("tokenizer_config", None),
    "deepspeed: {scheduler: {type: OneCycle}}": ("deepspeed", None),
    "micro_batch_size: auto": ("micro_batch_size", None),
    "brand_new_trick: false": ("brand_new_trick: unknown key", None),
    "num_epoch: 2": ("num_epoch: unknown key, which may change the result. Did you mean num_epochs?", None),
}
FACTORY_REFUSALS = {
    "model_name_or_path: Qwen/Qwen3-8B, template: default": ("template", OWN_TEMPLATE),
    "model_name_or_path: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B, template: qwen": ("temp", OWN_TEMPLATE),
    "quantization_bit: 4, quantization_method: gptq": ("quantization_bit", "tuning=lora"),
    "default_system: ''": ("default_system", "recipes.data.system_prompt=null"),
    "stage: kto, pref_beta: 0.1": ("stage", "technique=sft"),
    "finetuning_type: freeze, freeze_trainable_layers: 2": ("finetuning_type", "tuning=full"),
    "quantization_bit: 8": ("quantization_bit", "recipes.tuning.method=lora"),
    "template: alpaca": ("template", OWN_TEMPLATE),
    "dataset: tide": ("dataset: data/dataset_info.json has no 'tide'. Did", OTHER_DATA),
    "dataset_dir: elsewhere": ("dataset", OTHER_DATA),
    "dataset: hinted": ("dataset.hinted: the column hint", OTHER_DATA),
    "dataset: 'tickets,letters'": ("dataset: its datasets", OTHER_DATA),
    "dataset: swapped": ("dataset.swapped.tags.user_tag", OTHER_DATA),
    "dataset: clips": ("dataset.clips.columns.videos", OTHER_DATA),
    "dataset: sampled": ("dataset.sampled.num_samples", OTHER_DATA),
    "dataset: 'knots,tides', max_samples: 4": ("max_samples", "recipes.data.limit=7"),
    "dataset: 'knots,tides', mix_strategy: interleave_under": ("mix", "recipes.data.weights=[1,1]"),
    "stage: pt, packing: false": ("packing", "technique=sft"),
    "stage: dpo, adapter_name_or_path: /sft": ("adapter_name_or_path", "recipes.model.adapter=/sft"),
    "use_asft_loss: true, asft_alpha: 0.1": ("use_asft_loss", "recipes.technique.kl_weight=0.1"),
    "mask_history: true": ("mask_history", None),
    "export_dir: out, export_size: 2": ("export_dir", None),
}


@pytest.mark.parametrize(("base", "changes", "expected"), cases(AXOLOTL_REFUSALS, FACTORY_REFUSALS))
def test_a_key_that_would_change_the_result_is_refused_until_it_is_overridden(translated, base, changes, expected):
    key, lifted_by = expected
    with pytest.raises(Refusal) as caught:
        translated(base, changes)
    problem = caught.value.problems[0]
    assert problem.partition("): ")[2].startswith(key)
    if lifted_by:
        assert lifted_by.partition("=")[0].replace("recipes.tuning.method", "tuning") in problem
        translated(base, changes, lifted_by)


def test_other_training_data_does_not_drop_the_columns_of_the_validation_data(peer, refused):
    job = [peer(FACTORY, "eval_dataset: tickets"), "cluster=slurm", OTHER_DATA]
    (problem,) = refused(*job)
    assert "validation data would apply to recipes.data.train too" in problem and "(ask, reply)" in problem
    assert recipe(*job, "recipes.data.val=/b")["data"]["columns"]["prompt"] is None


def test_a_bad_value_is_named_as_the_file_has_it(peer, refused):
    assert refused(peer(AXOLOTL, "lora_r: -1"), "cluster=slurm")[0].startswith("lora_r (here recipes.tuning.rank): ")
    assert refused(peer(AXOLOTL), "cluster=slurm", "recipes.tuning.rank=-1")[0].startswith("recipes.tuning.rank: ")


def test_a_bad_rank_is_one_problem(peer, refused):
    (problem,) = refused(peer(FACTORY, "lora_rank: abc"), ONE_GPU)
    assert "lora_rank: should be a whole number" in problem


@pytest.mark.parametrize(
    ("base", "changes", "expected"),
    [
        (AXOLOTL, "type: chat_template", {"MessagesQ", "MessagesA"}),
        (AXOLOTL, "type: chat_template, field_messages: conversations", {"SharedQ", "SharedA"}),
        (AXOLOTL, "type: alpaca", {"Instruction", "Input", "Output"}),
        (AXOLOTL, "type: completion", {"Text"}),
        (FACTORY, "dataset: both", {"Instruction", "Input", "Output"}),
        (FACTORY, "dataset: shared", {"SharedQ", "SharedA"}),
        (FACTORY, "dataset: queried", {"Input", "Output"}),
    ],
)
def test_rows_of_several_formats_train_the_columns_that_the_file_means(
    cli, peer, write, tiny_model, base, changes, expected
):
    row = {name: f"={name.title()}=" for name in ("instruction", "input", "output", "text")}
    row["messages"] = [{"role": "user", "content": "=MessagesQ="}, {"role": "assistant", "content": "=MessagesA="}]
    row["conversations"] = [{"from": "human", "value": "=SharedQ="}, {"from": "gpt", "value": "=SharedA="}]
    write("data/both.jsonl", json.dumps(row))
    changes = f"datasets: [{{path: data/both.jsonl, {changes}}}]" if base is AXOLOTL else changes
    result = cli("data", peer(base, changes), f"model={tiny_model}", ONE_GPU)
    assert result.status == 0, result.err
    assert set(re.findall(r"=([A-Z]\w+)=", result.out.replace("[[", ""))) == expected


@pytest.mark.parametrize(
    ("changes", "override", "columns", "sentence"),
    [
        (
            "datasets: [{path: /t.jsonl, type: completion}, {path: /a.json, type: alpaca}]",
            DETECT,
            {},
            "for: datasets.0 (text), datasets.1 (instruction, output).",
        ),
        ("test_datasets: [{path: /a.json, type: alpaca}]", DETECT, {}, ", test_datasets.0 (instruction, output)."),
        ("", OTHER_DATA, {}, "for: datasets.0 (messages)."),
        (
            "datasets: [{path: /a.json, type: {field_input: input, format: '{instruction}'}}]",
            ONE_GPU,
            {"prompt": "instruction", "completion": "output"},
            "these columns: context, history, input,",
        ),
        (
            "rl: dpo, datasets: [{path: a/b, type: chatml.intel}]",
            ONE_GPU,
            {"prompt": "question", "chosen": "chosen", "rejected": "rejected"},
            "these columns: context, history, input,",
        ),
    ],
)
def test_the_warning_says_what_is_left_to_detection(cli, peer, changes, override, columns, sentence):
    result = cli("show", "--json", peer(AXOLOTL, changes), override, "cluster=slurm")
    found = get_key(result.json(), "recipes.data.columns") or {}
    assert {part: name for part, name in found.items() if name} == columns
    assert sentence in result.err


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("NousResearch/Meta-Llama-3.1-8B", "llama3"),
        ("meta-llama/Llama-3.2-11B-Vision-Instruct", "llama3_2_vision mllama"),
        ("meta-llama/Llama-4-Scout-17B-16E", "llama4"),
        ("Qwen/Qwen2.5-32B-Instruct", "qwen qwen_25 chatml"),
        ("mistralai/Mixtral-8x7B-v0.1", "mistral mistral_v1"),
        ("microsoft/Phi-3.5-mini-instruct", "phi phi_3 phi_35"),
        ("microsoft/phi-4", "phi4 phi_4"),
        ("google/gemma-3-4b-it", "gemma3"),
        ("openai/gpt-oss-20b", "gpt gpt_oss"),
        ("tiiuae/Falcon-H1-7B-Base", "falcon_h1"),
        ("acme/otter-7b", "tokenizer_default_fallback_chatml"),
    ],
)
def test_the_models_own_template_only_gets_a_warning(show, model, names):
    for name in names.split():
        result = show(AXOLOTL, f"base_model: {model}, chat_template: {name}")
        assert result.status == 0 and "own chat template" in result.err, name


def test_a_folders_family_comes_from_its_config(show, write):
    folder = write("llama3/config.json", '{"model_type": "qwen2"}').parent
    base = FACTORY | {"model_name_or_path": str(folder)}
    assert show(base, "template: qwen").status == 0
    assert "llama3 is not known to be" in show(base, "template: llama3").err
    assert show(base, "template: default, stage: pt").status == 0


def test_overrides_win(peer):
    file = peer(FACTORY, "max_steps: 9, warmup_steps: 3, eval_dataset: knots, max_samples: 2, dataset: 'tides,knots'")
    overrides = ["training.epochs=2", "training.warmup_ratio=0.5", "data.val_fraction=0.1", "tuning.rank=32"]
    expected = {
        "model.name_or_path": "Qwen/Qwen3-8B",
        "training.max_steps": None,
        "training.warmup_steps": None,
        "data.val": None,
        "data.train": "/a",
        "data.limit": 2,
        "tuning.alpha": 64,
    }
    found = recipe(file, ONE_GPU, "model=qwen3_8b", OTHER_DATA, *(f"recipes.{each}" for each in overrides))
    assert_has(found, expected)


def test_a_recipe_can_extend_such_a_file_and_lift_a_refusal(peer, write):
    peer(AXOLOTL, "load_in_8bit: true")
    write("ours.yaml", "defaults: [peer.yaml]\ntuning: qlora\ninstance_type: g5.12xlarge")
    assert_has(recipe("recipes=ours.yaml"), {"tuning.method": "qlora", "training.global_batch_size": 24})


@pytest.mark.parametrize(
    ("changes", "overrides", "gpus", "assumption"),
    [
        ("", "instance_type=ml.g5.12xlarge cluster=slurm recipes.trainer.num_nodes=3", 12, None),
        ("", "instance_type=p5.48xlarge recipes.trainer.devices=2", 2, None),
        ("", "hardware.gpu_count=5", 5, None),
        ("context_parallel_size: 4", "instance_type=p5.48xlarge", 2, None),
        ("ray_num_workers: 7", "", 7, None),
        ("", "cluster=slurm", 8, "for 8 GPUs, since p5.48xlarge is the default instance_type"),
        ("", "", 3, "for 3 GPUs, since this machine has 3"),
    ],
)
def test_the_batch_is_multiplied_by_the_jobs_gpus(cli, peer, monkeypatch, changes, overrides, gpus, assumption):
    monkeypatch.setattr("launcher.recipe.instances.visible_gpus", lambda: [("GPU-0", "L4", 1)] * 3)
    result = cli("show", "--json", peer(AXOLOTL, changes), *overrides.split())
    assert get_key(result.json(), BATCH) == 2 * 3 * gpus
    assert assumption in result.err if assumption else result.err == CHAT_WARNING


def test_packing_is_explained_unless_the_batch_is_given(cli, peer):
    file = peer(AXOLOTL, "sample_packing: true")
    assert "6 packed sequences, and here it has 6 examples" in cli("show", file, ONE_GPU).err
    assert cli("show", file, f"{BATCH}=50").err == CHAT_WARNING


def test_one_warning_lists_the_keys_without_effect_and_no_default(show):
    changes = "finetuning_type: full, lora_dropout: 0.1, eval_steps: 5, flash_attn: fa2, lr_scheduler_type: constant"
    assert show(FACTORY, changes).err == (
        "warning: peer.yaml (LLaMA-Factory): These keys have no effect here: eval_steps, flash_attn, lora_dropout. "
        "Whatever the file says, rows may also use these columns: context, history, system, tools.\n"
    )


def test_a_token_in_the_file_is_never_shown(show):
    result = show(FACTORY, "hf_hub_token: hunter2-token, swanlab_api_key: hunter2-key")
    assert result.status == 0 and "hunter2" not in result.out + result.err


@pytest.mark.parametrize(
    "text",
    [
        "model: qwen3_8b\nbase_model: acme/otter-7b",
        "training: {epochs: 2}\nmodel_name_or_path: acme/otter-7b\ncutoff_len: 9",
        "recipes.training.epochs: 2\nbase_model: acme/otter-7b",
        "model_name_or_path: acme/otter-7b\ndataset_name: acme/chats",
    ],
)
def test_another_file_with_such_a_key_only_gets_a_hint(write, refused, text):
    write("ours.yaml", text)
    assert any(line.endswith("Did you mean recipes.model.name_or_path?") for line in refused("recipes=ours.yaml"))


def test_each_rule_leads_somewhere():
    for table in tables():
        for key, rule in table.keys.items():
            assert rule.to or rule.convert or rule.unused or rule.only is not None, key
            assert not rule.our_key or Override(rule.our_key, "").is_known, key
        for key, rule in (table.keys | table.dataset_keys).items():
            assert not rule.unused or " " in rule.unused, f"{key} names a reason that does not exist"
            if rule.convert:
                name = rule.convert if ":" in rule.convert else f"conversions:{rule.convert}"
                assert callable(resolve_name(f"launcher.recipe.peers.{name}"))
        assert all(key in table.keys or Override(key, "").is_known for key in table.defaults)


def test_the_tables_are_shipped_with_a_job():
    files = [*ROOT.glob("launcher/recipe/peers/tables/*"), ROOT / "launcher/recipe/instances.yaml"]
    assert {str(path.relative_to(ROOT)) for path in files} <= package_files().keys()


def test_lora_on_a_70b_awq_checkpoint(cli, peer, write):
    quantization = {"quant_method": "awq", "bits": 4, "group_size": 128}
    config = model_catalog()["meta-llama/Llama-3.3-70B-Instruct"] | {"quantization_config": quantization}
    folder = write("llama-70b/config.json", json.dumps(config)).parent
    changes = (
        f"model_name_or_path: {folder}, quantization_bit: 4, stage: sft, do_train: true, lora_target: all, "
        "template: llama3, cutoff_len: 1024, per_device_train_batch_size: 1, gradient_accumulation_steps: 4, "
        "bf16: true, output_dir: saves/70b, plot_loss: true, report_to: none"
    )
    arguments = [peer(FACTORY, changes), "instance_type=p5.48xlarge"]
    shown = cli("show", *arguments)
    assert shown.err.count("\n") == 1 and "quantization_bit" in shown.err
    expected = {"tuning.method": "lora", "data.max_length": 1024, "training.global_batch_size": 32}
    assert_has(yaml.safe_load(shown.out)["recipes"], expected)
    write("shown.yaml", shown.out)
    assert load(["recipes=shown.yaml"]) == load(arguments)

    plan = cli("plan", "--json", *arguments).json()
    hidden, attention, feed_forward = 8192, 1024, 28672
    widths = 2 * (hidden + hidden) + 2 * (hidden + attention) + 3 * (hidden + feed_forward)
    assert plan["fits"] and plan["trainable_parameters"] == 80 * 8 * widths
    assert 33 < plan["memory_gib"]["weights"] < 45  # Four bits each, whole on every GPU.


def test_the_batch_stays_when_a_run_resumes_on_other_hardware(cli, peer, tmp_path):
    file = peer(AXOLOTL, "base_model: Qwen/Qwen3-8B")
    launched = cli(file, "cluster=slurm", "instance_type=p5.48xlarge", "recipes.run.name=run", "dry_run=true")
    assert launched.status == 0, launched.err
    resumed = cli("resume", "run", "instance_type=g6e.12xlarge", "dry_run=true")
    assert resumed.status == 0, resumed.err
    saved = read_saved(tmp_path / "results/run/recipe.yaml")
    assert (saved.instance_type, saved.recipes.training.global_batch_size) == ("g6e.12xlarge", 48)


@pytest.mark.integration
def test_a_file_trains_and_what_show_prints_is_the_same_run(cli, peer, write, tiny_model, tmp_path):
    changes = (
        f"model_name_or_path: {tiny_model}, dataset: 'tides,knots', lora_rank: 2, lora_target: 'q_proj,v_proj', "
        "per_device_train_batch_size: 2, gradient_accumulation_steps: 2, num_train_epochs: 2, learning_rate: 0.03"
    )
    file = peer(FACTORY, changes)
    result = cli(file, ONE_GPU)
    assert result.status == 0, result.err
    (folder,) = (tmp_path / "results").glob("*-sft-lora-*")
    rows = [row for row in Run.find(str(folder)).metrics() if "loss" in row]
    assert [row["learning_rate"] for row in rows] == pytest.approx([0.03, 0.02, 0.01, 0])
    assert rows[-1]["loss"] < rows[0]["loss"]
    adapter = json.loads((folder / "model/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"], sorted(adapter["target_modules"])) == (2, 4, ["q_proj", "v_proj"])

    write("shown.yaml", cli("show", file, ONE_GPU).out)
    assert cli("recipes=shown.yaml").status == 0
    assert list((tmp_path / "results").glob("*-sft-lora-*")) == [folder]


def test_long_context_options_are_carried_over(translated):
    on = translated(AXOLOTL, "context_parallel_size: 2, tiled_mlp: true, activation_offloading: legacy")
    assert_has(on, {"trainer.context_parallel": 2, "trainer.context_parallel_fallback": True})
    assert_has(on, {"training.tiled_mlp": True, "training.activation_offload": True})
    off = translated(AXOLOTL, "sequence_parallel_degree: 1, tiled_mlp: false, activation_offloading: false")
    assert off == translated(AXOLOTL)
    factory = translated(FACTORY, "sequence_parallel_size: 2, use_unsloth_gc: true")
    assert_has(factory, {"trainer.context_parallel": 2, "training.activation_offload": True})
