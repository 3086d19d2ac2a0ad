"""A model that was trained on pictures: its export in plain transformers and PEFT, its commands and its evaluation."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from launcher.api import Run
from launcher.data.formats.prompts import Prompt
from launcher.data.images.markers import with_markers
from launcher.data.images.store import add_image
from launcher.data.prepare import prepare
from launcher.recipe.compose import load
from launcher.recipe.schema.techniques.judge import Judge
from launcher.runs.export_options import ExportOptions
from launcher.runs.inference import ModelInput, Sampling
from launcher.support.errors import Failure, Refusal
from launcher.support.files import read_json, write_json
from launcher.training import tools
from launcher.training.generation.episodes import Episode
from launcher.training.inference import AnsweringModel
from launcher.training.outputs.check import ExportCheck
from launcher.training.outputs.formats import export_model
from launcher.training.rewards.base import TrainerState
from launcher.training.rewards.judge import JudgeReward
from tests.alignment.servers import chat_reply, serving
from tests.data.test_image_tokens import own_processor
from tests.support.helpers import write_jsonl
from tests.support.images import draw, encoded
from tests.training.harness import train
from tests.training.marks import full
from tests.training.vision_models import MODELS, load_plain_vision, plain_image_loss
from tests.vision.support import cases

pytestmark = pytest.mark.slow
PROJECTOR, TOWER = (f"recipes.tuning.train_vision={each}" for each in ("projector", "all"))
NEW_TOKENS = 8
EVALUATE = ["recipes.evaluation.at_end=true", f"recipes.evaluation.max_new_tokens={NEW_TOKENS}"]
EVALUATE += ["recipes.evaluation.metrics=[exact_match,perplexity]"]


def picture_of(data_file, number):
    return data_file.parent / "pictures" / f"{number}.png"


def plain_prompt(name, folder, question, *pictures):
    """The inputs that the processor saved in `folder` makes."""
    family = MODELS[name][0]
    if family in ("idefics3", "mllama"):
        processor = transformers.AutoProcessor.from_pretrained(folder)
    else:  # Their video processors need torchvision.
        processor = own_processor(family, folder)
    parts = [*({"type": "image"} for _ in pictures), {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    images = [[Image.open(path) for path in pictures]]
    inputs = dict(processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt"))
    inputs.pop("num_soft_tokens_per_image", None)
    return inputs


def plain_answer(model, folder, inputs, count=NEW_TOKENS):
    stop_ids = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    ids = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=stop_ids, pad_token_id=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def predictions(run, role="model"):
    (path,) = run.outputs.path.rglob(f"{role}.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def score(run, metric, role="model"):
    (found,) = (each for each in read_json(run.outputs.eval_file)["scores"] if each["metric"] == metric)
    return found[role]["value"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_5", ["tuning=lora", PROJECTOR, "recipes.data.image_max_tokens=8"]),
        ("idefics3", ["tuning=full", "recipes.data.image_max_tokens=4", "recipes.data.system_prompt=Look."]),
        full("idefics3", ["tuning=lora", TOWER]),
        full("qwen3_5", ["tuning=full", TOWER, "recipes.data.image_max_tokens=8"]),
        full("gemma4", ["tuning=lora", TOWER, "recipes.data.system_prompt=Look."]),
        full("gemma4_per_layer", ["tuning=full", PROJECTOR]),
        full("mllama", ["tuning=dora", PROJECTOR]),
        full("mllama", ["tuning=full"]),
        full("qwen3_5_moe", ["tuning=lora"]),
    ],
)
def test_every_use_of_the_model_answers_as_plain_transformers_does(
    job_for, folder_of, data_file, tmp_path, capsys, name, settings
):
    job = job_for(name, *settings, *EVALUATE, f"recipes.data.val={data_file}", "recipes.exp_manager.show_sample=true")
    run = train(tmp_path / "run", job).succeeded()
    config, saved = run.folder.config(), run.outputs.model_dir
    is_adapter = config.recipes.tuning.uses_adapters
    plain = load_plain_vision(saved, folder_of(name) if is_adapter else None)
    examples = prepare(config).train
    by_picture = [plain_prompt(name, saved, "Which color?", picture_of(data_file, number)) for number in (0, 1)]
    ids = by_picture[0]["input_ids"][0].tolist()
    assert examples[0].sequences[0].ids[: len(ids)].tolist() == ids
    expected = [plain_answer(plain, saved, inputs) for inputs in by_picture]

    rows = predictions(run)
    assert [rows[0]["prediction"], rows[2]["prediction"]] == expected
    assert rows[0]["prompt"][-1]["content"] == "<image>Which color?" and len(rows[0]["images"]) == 1
    if "image_max_tokens" not in str(settings):  # The oracle's loss takes the processor in a full model's folder.
        loss = plain_image_loss(plain, folder_of(name), examples).item()
        assert np.log(score(run, "perplexity")) == pytest.approx(loss, abs=1e-4)
    sample = read_json(run.outputs.sample_file)
    assert sample["prompt"].count("<image>") == 1
    assert sample["after"] == plain_answer(plain, saved, by_picture[0], 48).strip()

    digests = [add_image(picture_of(data_file, number).read_bytes()) for number in (0, 1)]
    capsys.readouterr()
    tools.generate(run.folder, "Which color?", NEW_TOKENS, 0.0, base=False, images=digests[1:])
    assert capsys.readouterr().out == expected[1] + "\n"
    chats = [[{"role": "user", "content": with_markers("Which color?", [digest])}] for digest in digests]
    model = AnsweringModel(run.folder, saved)
    with model.generating():
        answers = model.answer(list(map(ModelInput, chats, range(2))), Sampling(NEW_TOKENS, 0, 1, 0), lambda _: False)
    assert [each.text for each in answers] == expected

    for kind in ("merged", "adapter") if is_adapter else ("merged",):
        export_model(run.folder, None, to := tmp_path / kind, ExportOptions(format=kind))
        exported = load_plain_vision(to, folder_of(name) if kind == "adapter" else None)
        with torch.no_grad():
            logits = exported(**plain_prompt(name, to, "Which color?", picture_of(data_file, 0))).logits
            torch.testing.assert_close(logits, plain(**by_picture[0]).logits, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def smol_run(tiny_job, folder_of, data_file, tmp_path_factory):
    settings = [f"recipes.model.name_or_path={folder_of('idefics3')}", f"recipes.data.train={data_file}"]
    settings += ["tuning=lora", PROJECTOR, "recipes.training.max_steps=2", "recipes.data.image_max_tokens=4"]
    job = [*tiny_job, *settings, "recipes.exp_manager.merge=true"]
    return train(tmp_path_factory.mktemp("runs") / "run", job).succeeded()


@pytest.fixture(scope="module")
def answer_of(smol_run):
    folder = smol_run.outputs.merged_dir
    model = load_plain_vision(folder)
    return lambda *prompt: plain_answer(model, folder, plain_prompt("idefics3", folder, *prompt))


def test_the_model_cards_code_runs(smol_run, folder_of, data_file, capsys):
    printed = []
    for folder in (smol_run.outputs.model_dir, smol_run.outputs.merged_dir):
        card = (folder / "README.md").read_text()
        assert "pipeline_tag: image-text-to-text" in card
        code = re.search(r"(?s)```python\n(.*?)```", card)[1].replace("path/to/this/folder", str(folder))
        code = code.replace("path/to/the/base/model", str(folder_of("idefics3")))
        exec(code.replace("picture.png", str(picture_of(data_file, 0))), {})
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] and printed[0].count("<image>") == 4


def test_the_exports_check_notices_another_projector_and_another_processor(smol_run, folder_of, tmp_path):
    check = ExportCheck(smol_run.folder.config(), smol_run.outputs, smol_run.outputs.model_dir)
    exported = shutil.copytree(smol_run.outputs.merged_dir, tmp_path / "merged")
    check.in_transformers(exported, "float32")
    weights, base = (load_file(each / "model.safetensors") for each in (exported, folder_of("idefics3")))
    save_file(weights | {key: base[key] for key in base if "connector" in key}, exported / "model.safetensors")
    with pytest.raises(Failure, match="its logits are off"):
        check.in_transformers(exported, "float32")
    settings = exported / "preprocessor_config.json"
    write_json(settings, read_json(settings) | {"image_mean": [0.1, 0.1, 0.1]})
    with pytest.raises(Failure, match="other pixels"):
        check.in_transformers(exported, "float32")
    shutil.copy(folder_of("idefics3") / settings.name, settings)
    with pytest.raises(Failure, match="a prompt with a picture has other tokens"):
        check.in_transformers(exported, "float32")


@pytest.mark.full
def test_generate_chat_and_predict_read_pictures(smol_run, answer_of, data_file, tmp_path, cli):
    run = Run(smol_run.folder)
    first, second = (picture_of(data_file, number) for number in (0, 1))
    result = cli("generate", str(run.folder.path), "Which?", f"--image={first}", f"--image={second}")
    assert result.status == 0, result
    assert run.generate("Which?", images=[first, second], max_new_tokens=NEW_TOKENS) == answer_of(
        "Which?", first, second
    )
    with run.chat(max_new_tokens=NEW_TOKENS) as chat:
        assert chat.send("<image>Which?", images=Image.open(second)) == answer_of("Which?", second)
        chat.send("And this?", images=[first.read_bytes()])
        assert len(chat.messages) == 4
    shutil.copy(first, tmp_path / "a.png")
    records = [{"question": "Which?", "image": each} for each in ("a.png", str(second), None)]
    output = run.predict(
        write_jsonl(tmp_path / "new.jsonl", records), tmp_path / "out.jsonl", max_new_tokens=NEW_TOKENS
    )
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [row.pop("prediction") for row in rows][:2] == [answer_of("Which?", first), answer_of("Which?", second)]
    assert rows == records


@pytest.mark.full
def test_transformers_server_takes_a_picture(smol_run, answer_of, data_file):
    openai = pytest.importorskip("openai")
    picture = picture_of(data_file, 1)
    url = f"data:image/png;base64,{base64.b64encode(picture.read_bytes()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Which?"}]
    with Run(smol_run.folder).serve(server="transformers", model=smol_run.outputs.merged_dir, port=0) as server:
        reply = openai.OpenAI(base_url=server.url, api_key="none").chat.completions.create(
            model=server.model, messages=[{"role": "user", "content": parts}], max_tokens=NEW_TOKENS, temperature=0
        )
    assert reply.choices[0].message.content.strip() == answer_of("Which?", picture).strip()


def test_bad_pictures_are_refused_before_the_model_is_loaded(smol_run, data_file, tmp_path):
    run = Run(smol_run.folder)
    (broken := tmp_path / "broken.png").write_text("no picture")
    for prompt, images, message in [
        ("What?", [tmp_path / "missing.png"], "There is no picture at"),
        ("What?", [broken], "broken.png: it is in none of PNG"),
        ("<image><image>", [picture_of(data_file, 0)], "has 2 <image> for 1 picture"),
    ]:
        with pytest.raises(Refusal, match=message):
            run.generate(prompt, images=images)
    records = write_jsonl(tmp_path / "new.jsonl", [{"prompt": "<image>What?", "images": ["missing.png"]}])
    with pytest.raises(Refusal, match=r"new\.jsonl.*1.*missing\.png: it does not exist"):
        run.predict(records, tmp_path / "out.jsonl")


@pytest.mark.parametrize(("name", "tuning"), [full("qwen3_5", "full"), full("mllama", "full"), full("qwen3_5", "lora")])
def test_a_run_on_text_is_evaluated_on_pictures(job_for, folder_of, data_file, chats_file, tmp_path, name, tuning):
    job = job_for(name, f"tuning={tuning}", *EVALUATE, f"recipes.evaluation.data={data_file}")
    examples = prepare(load(job)).train
    job += [f"recipes.data.train={chats_file}", *(["recipes.exp_manager.merge=true"] if tuning == "lora" else [])]
    run = train(tmp_path / "run", job).succeeded()
    tuned = run.outputs.merged_dir if tuning == "lora" else run.outputs.model_dir
    for role, folder in (("model", tuned), ("base", folder_of(name))):
        loss = plain_image_loss(load_plain_vision(folder), folder_of(name), examples).item()
        assert np.log(score(run, "perplexity", role)) == pytest.approx(loss, abs=1e-4)
    with pytest.raises(Refusal, match="trained on text alone"):
        Run(run.folder).generate("What?", images=picture_of(data_file, 0))
    with pytest.raises(Refusal, match="trained on text alone"):
        Run(run.folder).predict(data_file, tmp_path / "out.jsonl")


def test_an_evaluation_job_keeps_pictures_with_the_same_tokens_apart(smol_run, answer_of, data_file, tmp_path):
    """With one prompt in a batch, the second would find the first's answer in the cache of finished batches."""
    job = ["technique=evaluate", f"model={smol_run.folder.path}", f"recipes.evaluation.data={data_file}", *EVALUATE[1:]]
    run = train(tmp_path / "evaluation", [*job, "recipes.evaluation.batch_size=1"]).succeeded()
    expected = [answer_of("Which color?", picture_of(data_file, number)) for number in (0, 1)]
    assert [predictions(run)[index]["prediction"] for index in (0, 2)] == expected
    (answers,) = run.outputs.path.rglob("model.jsonl")
    saved = [
        f"recipes.evaluation.answers={answers}",
        f"recipes.evaluation.base_answers={answers.with_name('base.jsonl')}",
    ]
    rescored = train(tmp_path / "rescored", ["technique=evaluate", *saved, "recipes.evaluation.metrics=[exact_match]"])
    for role in ("model", "base"):
        assert [row["prediction"] for row in predictions(rescored.succeeded(), role)] == [
            row["prediction"] for row in predictions(run, role)
        ]


@pytest.mark.parametrize("name", cases("no image parts", "no system turn", default=["no system turn"]))
def test_a_template_that_cannot_take_parts_is_exported_as_one_that_can(job_for, data_file, tmp_path, name):
    if name == "no system turn":
        parts = "{% for p in m['content'] %}{{ '<image>' if p['type'] == 'image' else p['text'] }}{% endfor %}"
        body = "{% if m['content'] is string %}{{ m['content'] }}{% else %}" + parts + "{% endif %}"
    else:
        body = "{{ '' + m['content'] }}"
    turn = "{{ m['role'] }}: " + body + "<end_of_utterance>"
    template = "{% for m in messages if m['role'] != 'system' %}" + turn + "{% endfor %}"
    (path := tmp_path / "chat.jinja").write_text(template + "{% if add_generation_prompt %}assistant: {% endif %}")
    job = job_for("idefics3", "tuning=lora", f"recipes.model.chat_template={path}", "recipes.data.system_prompt=Look.")
    run = train(tmp_path / "run", job).succeeded()
    ids = plain_prompt("idefics3", run.outputs.model_dir, "Which color?", picture_of(data_file, 0))["input_ids"][0]
    assert prepare(load(job)).train[0].sequences[0].ids[: len(ids)].tolist() == ids.tolist()


@pytest.mark.parametrize("sends", [True, False])
def test_a_judge_gets_the_pictures_only_if_asked(tmp_path, monkeypatch, sends):
    monkeypatch.setenv("HYPERLAUNCH_CACHE_DIR", str(tmp_path))
    group = []
    for size in ((48, 32), (20, 60)):
        turns = [{"role": "user", "content": with_markers("What?", [add_image(encoded(draw(0, size)[0]))])}]
        answer = [{"role": "assistant", "content": "A shape"}]
        group.append(Episode(0, Prompt(turns, [], {}, None, False), "here", 0, turns=answer))
    contents = []

    def reply(body, _):
        contents.append(body["messages"][1]["content"])
        return chat_reply("Score: 5")

    with serving(reply) as url:
        reward = JudgeReward(Judge(url=f"{url}/v1", model="wise", send_images=sends), 1)
        assert reward.score([group], TrainerState(0, 1)) == [0.5, 0.5]
    if not sends:
        assert len(contents) == 1 and "user: <image>What?" in contents[0]
        return
    files = (base64.b64decode(image["image_url"]["url"].partition(",")[2]) for image, _ in contents)
    assert [Image.open(io.BytesIO(each)).size for each in files] == [(48, 32), (20, 60)]
