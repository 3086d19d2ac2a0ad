"""Generating from prompts with pictures, against transformers' `generate`, and the techniques that do so."""

import json

import pytest
import torch

from launcher.api import launch
from launcher.data.formats.prompts import Prompt
from launcher.data.prepare import prepare
from launcher.recipe.compose import load
from launcher.support.errors import Refusal
from launcher.training.generation import continuous_batch
from launcher.training.generation.episodes import Episode
from launcher.training.generation.generator import GenerationRequest, SamplingParams
from launcher.training.generation.model_generator import ModelGenerator
from launcher.training.rollouts.saved_groups import decode_groups, encode_groups
from tests.training.harness import train
from tests.training.marks import full
from tests.training.vision_models import load_plain_vision, plain_inputs
from tests.vision.support import FSDP, grid, runner_and_data

pytestmark = pytest.mark.slow
RLVR = ["technique=rlvr", "recipes.technique.max_new_tokens=6", "recipes.technique.group_size=2"]
EXACT = "recipes.technique.rewards=[exact_match]"
REWARD = """
import hashlib, json, pathlib

def noted(prompts, completion_ids, image_paths=None, **_):
    pictures = [hashlib.sha256(pathlib.Path(path).read_bytes()).hexdigest() for path in (image_paths or [[]])[0]]
    with open(__file__ + ".log", "a") as log:
        log.write(json.dumps({"prompt": prompts[0], "pictures": pictures}) + "\\n")
    return [sum(ids) % 7 / 7 for ids in completion_ids]
"""


def plain_greedy(model, folder, sequence, count):
    """Return the tokens of transformers' `generate`, and their logits."""
    inputs = plain_inputs(model, folder, sequence)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    options = {"eos_token_id": [], "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False, **options)
    return output.sequences[0, len(sequence.ids) :].tolist(), torch.cat(output.logits)


@pytest.mark.parametrize(
    ("name", "cache"),
    grid(
        ("own",),
        ("transformers",),
        default=[("qwen3_5", "own"), ("gemma4", "own"), ("mllama", "own"), ("qwen3_5", "transformers")],
    ),
)
def test_greedy_completions_are_those_of_transformers(job_for, folder_of, monkeypatch, name, cache):
    """The prompts differ only in their picture, share one, have two, or have none. Three run at a time."""
    monkeypatch.setattr(continuous_batch, "_MIN_PREFIX_SAVING", 1)
    shares = f"recipes.training.share_prefixes={cache == 'own'}"
    runner, data = runner_and_data(job_for(name, *RLVR, EXACT, "tuning=full", shares))
    prompts = [data[index].sequences[0] for index in (0, 2, 6, 1, 0, 4, 5, 7)]
    assert prompts[0].ids.tolist() == prompts[1].ids.tolist() and prompts[0].images != prompts[1].images
    limits = 20, 7, 3, 5, 2, 9, 6, 4
    requests = [
        GenerationRequest(tuple(each.ids.tolist()), limit, 0, images=each.images)
        for each, limit in zip(prompts, limits, strict=True)
    ]
    generator = ModelGenerator(runner, [], 512, batch_size=3)
    with generator.generating():
        # With one candidate it is greedy, and still returns log-probabilities, which show a small error too.
        completions = sorted(generator.stream(requests, SamplingParams(1.0, top_k=1)))
        greedy = generator.generate(requests[:2], SamplingParams(0))
    plain = load_plain_vision(folder_of(name))
    for prompt, limit, completion in zip(prompts, limits, completions, strict=True):
        ids, logits = plain_greedy(plain, folder_of(name), prompt, limit)
        assert completion.ids == ids
        assert completion.log_probs == pytest.approx(logits.log_softmax(dim=-1).amax(dim=-1).tolist(), abs=2e-5)
    assert greedy == [each.ids for each in completions[:2]]
    assert completions[0].log_probs[0] != pytest.approx(completions[1].log_probs[0], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "parallelism"),
    [
        ("qwen3_5", ["tuning=lora", "recipes.tuning.train_vision=projector"], [FSDP]),
        full("mllama", ["tuning=lora"], [FSDP, "recipes.technique.gather=blocks"]),
        full("gemma4", ["tuning=full", "recipes.tuning.train_vision=all", "recipes.technique.beta=0.1"], [FSDP]),
        full("idefics3", ["tuning=qlora", "recipes.technique.max_staleness=1"], ["recipes.trainer.strategy=ddp"]),
    ],
)
def test_rl_samples_and_trains_on_the_same_pictures(job_for, tmp_path, name, settings, parallelism):
    (reward := tmp_path / "reward.py").write_text(REWARD)
    job = job_for(name, *RLVR, *settings, f"recipes.technique.rewards=[{reward}:noted]")
    job += ["recipes.technique.importance_correction=token_truncate", "recipes.evaluation.at_end=false"]
    alone = train(tmp_path / "alone", job).succeeded()
    assert alone.column("grad_norm")[0] > 0 and alone.column("reward_failures") == [0, 0]
    assert abs(alone.column("sampler_mismatch")[0]) < 1e-4
    parallel = train(tmp_path / "parallel", [*job, *parallelism], 2)
    parallel.assert_same_as(alone)
    assert parallel.column("reward") == pytest.approx(alone.column("reward"))
    seen = [json.loads(line) for line in (tmp_path / "reward.py.log").read_text().splitlines()]
    digests = [span.digest for span in prepare(load(job)).train[4].sequences[0].images]
    assert {"prompt": [{"role": "user", "content": "Compare <image><image> please"}], "pictures": digests} in seen
    assert "\ufdd0" not in (alone.outputs.completions_dir / "step-000001.jsonl").read_text()


@pytest.mark.full
def test_multi_turn_episodes_and_on_policy_distillation_take_pictures(job_for, folder_of, tmp_path):
    (reward := tmp_path / "reward.py").write_text(REWARD)
    (tools := tmp_path / "tools.py").write_text('def zoom() -> str:\n    """Zoom in."""\n    return "<|image_pad|>"\n')
    rollouts = [*RLVR[1:], "tuning=lora", "recipes.evaluation.at_end=false", "recipes.data.max_length=4096"]
    job = job_for("qwen3_5", "technique=mtrl", *rollouts, f"recipes.technique.rewards=[{reward}:noted]")
    job += [f"recipes.technique.tools=[{tools}:zoom]", "recipes.technique.importance_correction=token_truncate"]
    with_tools = train(tmp_path / "tools", [*job, "recipes.exp_manager.merge=true"]).succeeded()
    assert abs(with_tools.column("sampler_mismatch")[0]) < 1e-4 and with_tools.column("left_out") == [0, 0]
    job = job_for("qwen3_5", "technique=distill", "recipes.technique.on_policy=true", *rollouts)
    job.append(f"recipes.technique.teacher={with_tools.outputs.merged_dir}")
    alone = train(tmp_path / "alone", job).succeeded()
    assert alone.column("loss")[0] > 0
    train(tmp_path / "parallel", [*job, FSDP], 2).assert_same_as(alone)


def test_a_group_that_was_sampled_ahead_keeps_its_pictures(job_for):
    example = prepare(load(job_for("idefics3", *RLVR, EXACT))).train[4]
    (prompt,) = example.sequences
    episode = Episode(0, Prompt.of(example), example.origin, 0, image_spans=[tuple(span) for span in prompt.images])
    episode.extend(prompt.ids.tolist(), sampled=False)
    episode.extend([7, 8], sampled=True)
    ((restored,),) = decode_groups(encode_groups([[episode]]))
    assert restored.example().sequences[0].images == prompt.images and len(prompt.images) == 2


def test_vllm_is_refused_at_launch_and_auto_does_without_it(job_for, cli):
    job = job_for("qwen3_5", *RLVR, EXACT, "cluster=slurm", "instance_type=p5.48xlarge", "recipes.model.dtype=auto")
    assert "only the built-in generator takes pictures" in str(cli("plan", *job, "recipes.technique.vllm=auto"))
    with pytest.raises(Refusal, match="vllm: only the built-in generator takes pictures"):
        launch(load([*job, "recipes.technique.vllm=colocate", "dry_run=true"]))
