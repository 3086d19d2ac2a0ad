"""Loss and gradients against plain transformers with all logits, and against TRL's distillation trainer."""

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div
from torch.utils._python_dispatch import TorchDispatchMode

from launcher.data.prepare import prepare
from launcher.recipe.compose import load
from launcher.training.context import TrainingContext
from launcher.training.model.lm_head import ChunkedHeadOutput
from launcher.training.objectives.divergence import DivergenceSettings, divergence_loss
from launcher.training.techniques.base import technique_class
from tests.support import tiny
from tests.training.architectures import GEMMA
from tests.training.plain import gradients, load_plain, runner_as_built

pytestmark = pytest.mark.slow
EXAMPLES = list(range(7))


def technique_as_built(overrides, **options):
    config = load(overrides)
    runner = runner_as_built(config, **options)
    context = TrainingContext(**vars(runner.context), data=prepare(config), schedule=None, checkpoints=None)
    return technique_class(config.recipes.technique.name)(context, runner)


def move_weights(technique):
    """Stand in for some training, so that every gradient counts and the model differs from its start."""
    torch.manual_seed(1)
    for weight in technique.runner.model.trainable_parameters().values():
        weight.data += torch.randn(weight.shape) * 0.03


def label_logits(model, examples, indices):
    """The logits that predict each label, and the labels. Each example runs by itself."""
    logits, labels = [], []
    for index in indices:
        (sequence,) = examples[index].sequences
        ids, is_label = torch.tensor(sequence.ids.tolist()), torch.tensor(sequence.loss_mask[1:].tolist())
        logits.append(model(input_ids=ids[None]).logits[0, :-1][is_label])
        labels.append(ids[1:][is_label])
    return torch.cat(logits), torch.cat(labels)


def plain_divergence(student, teacher, divergence="forward_kl", temperature=1.0, jsd_beta=0.5):
    def kl(first, second):
        return kl_div(second, first, log_target=True, reduction="batchmean")

    student, teacher = (student / temperature).log_softmax(-1), (teacher.detach() / temperature).log_softmax(-1)
    if divergence == "jsd":
        mixture = (jsd_beta * teacher.exp() + (1 - jsd_beta) * student.exp()).log()
        return jsd_beta * kl(teacher, mixture) + (1 - jsd_beta) * kl(student, mixture)
    return kl(teacher, student) if divergence == "forward_kl" else kl(student, teacher)


def our_step(technique):
    (metrics,) = technique.forward_backward(1, EXAMPLES)
    found = gradients(technique.runner.model.network)
    technique.runner.model.zero_grad()
    assert max(each.abs().max() for each in found.values()) > 1e-3
    return metrics, found


def plain_network(technique):
    """The student with none of our optimizations. tests/training holds that to transformers and PEFT."""
    return technique.runner.model.using(())


def assert_matches_plain(job, teacher, vocabulary=None, weight=0.0, **settings):
    keys = [f"recipes.technique.{key}={value}" for key, value in settings.items()]
    distill = ["technique=distill", f"recipes.technique.teacher={teacher}"]
    technique = technique_as_built([*job, *distill, *keys, f"recipes.technique.cross_entropy_weight={weight}"])
    move_weights(technique)
    metrics, found = our_step(technique)
    examples, student = technique.context.data.train, technique.runner.model.network
    plain_teacher = load_plain(teacher)
    if technique.context.config.recipes.model.special_tokens:
        plain_teacher.resize_token_embeddings(261, mean_resizing=False)
        embeddings = plain_teacher.get_input_embeddings().weight.data
        embeddings[259:] = embeddings[:259].mean(dim=0)
    with plain_network(technique):
        logits, labels = label_logits(student, examples, EXAMPLES)
        teacher_logits, _ = label_logits(plain_teacher, examples, EXAMPLES)
        expected = plain_divergence(logits[:, :vocabulary], teacher_logits[:, :vocabulary], **settings)
        expected = expected + weight * cross_entropy(logits, labels)
        expected.backward()
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(found, gradients(student), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("tuning", "settings"),
    [
        (["tuning=full"], {}),
        (["tuning=lora"], {"divergence": "reverse_kl", "temperature": 2, "weight": 0.3}),
        (["tuning=dora"], {"divergence": "jsd", "jsd_beta": 0.2, "temperature": 0.7}),
        (["recipes.tuning.target_modules=[all-linear,lm_head]"], {"divergence": "jsd", "weight": 1}),
        (["recipes.tuning.modules_to_save=[lm_head]"], {"temperature": 3}),
    ],
)
def test_each_divergence_and_tuning_matches_the_full_logits(tiny_job, teacher, tuning, settings):
    assert_matches_plain([*tiny_job, *tuning], teacher, **settings)


def saved(folder, name):
    """A soft cap, and two architectures that run with their own logits: one scales them, and one has a bias."""
    if name == "capped":
        return tiny.save_tiny_model(folder, "gemma4_text", **GEMMA | {"hidden_size_per_layer_input": 0})
    return tiny.save_tiny_model(folder, name, **({"logits_scaling": 0.5} if name == "granite" else {}))


@pytest.mark.parametrize(("student", "teacher"), [("capped", "granite"), ("phi", "capped")])
def test_any_lm_head_can_teach_and_learn(tiny_job, tmp_path, student, teacher):
    job = [*tiny_job, "tuning=full", f"recipes.model.name_or_path={saved(tmp_path / student, student)}"]
    assert_matches_plain(job, saved(tmp_path / teacher, teacher), weight=0.5, divergence="jsd", temperature=2)


@pytest.mark.parametrize(("student_rows", "teacher_rows"), [(272, 264), (259, 320)])
def test_spare_rows_of_the_vocabulary_are_left_out(tiny_job, tmp_path, student_rows, teacher_rows):
    student = tiny.save_tiny_model(tmp_path / "student", vocab_size=student_rows, tie_word_embeddings=True)
    teacher = tiny.save_tiny_model(tmp_path / "teacher", vocab_size=teacher_rows)
    job = [*tiny_job, "tuning=full", f"recipes.model.name_or_path={student}"]
    assert_matches_plain(job, teacher, vocabulary=259, weight=0.5, divergence="reverse_kl")


def test_new_tokens_are_learned_from_the_labels_alone(tiny_job, teacher):
    job = [*tiny_job, 'recipes.model.special_tokens=["It is","!!"]']
    assert_matches_plain(job, teacher, vocabulary=259, weight=0.5)


@pytest.mark.parametrize(("divergence", "beta"), [("forward_kl", 0.0), ("jsd", 0.3), ("reverse_kl", 1.0)])
def test_loss_and_gradients_match_trl(tiny_job, tiny_model, teacher, tmp_path, divergence, beta):
    from datasets import Dataset
    from trl import DistillationConfig, DistillationTrainer
    from trl.trainer.utils import pad

    keys = [f"teacher={teacher}", f"divergence={divergence}", "jsd_beta=0.3", "temperature=1.5"]
    technique = technique_as_built(
        [*tiny_job, "tuning=full", "technique=distill", *(f"recipes.technique.{each}" for each in keys)]
    )
    metrics, found = our_step(technique)

    arguments = DistillationConfig(tmp_path, use_cpu=True, bf16=False, report_to="none", beta=beta, temperature=1.5)
    prompts = Dataset.from_list([{"prompt": "unused"}] * 8)
    trainer = DistillationTrainer(
        load_plain(tiny_model), load_plain(teacher), arguments, prompts, processing_class=tiny.byte_tokenizer()
    )
    sequences = [technique.context.data.train[index].sequences[0] for index in EXAMPLES]
    ids = pad([torch.tensor(each.ids.tolist()) for each in sequences])
    present = pad([torch.ones(len(each.ids), dtype=torch.long) for each in sequences])
    is_label = pad([torch.tensor(each.loss_mask.tolist()).long() for each in sequences])
    inputs = {"prompt_ids": ids[:, :1], "prompt_mask": present[:, :1], "tool_mask": is_label[:, 1:]}
    expected = trainer.compute_loss(
        trainer.model, inputs | {"completion_ids": ids[:, 1:], "completion_mask": present[:, 1:]}
    )
    expected.backward()
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(found, gradients(trainer.model), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "extra",
    [
        ["tuning=full"],
        ["tuning=lora", "recipes.technique.kl_data={text}"],
        ["recipes.technique.kl_data={chats}", "recipes.technique.kl_max_length=48"],
        ["tuning=dora", "recipes.tuning.target_modules=[all-linear,lm_head,embed_tokens]"],
        ["recipes.tuning.modules_to_save=[lm_head,embed_tokens,input_layernorm]"],
        ['recipes.model.special_tokens=["It is"]'],
        ["recipes.model.adapter={adapter}"],
    ],
)
def test_the_guard_holds_to_the_model_as_it_started(tiny_job, general_text, chats_file, alone, extra):
    adapter = alone("sft").outputs.model_dir if "adapter" in extra[0] else None
    given = [each.format(text=general_text, chats=chats_file, adapter=adapter) for each in extra]
    overrides = [*tiny_job, *given, "recipes.technique.kl_weight=3"]
    technique, starting = technique_as_built(overrides), technique_as_built(overrides)
    data = technique.context.data
    assert technique.validate(data.train)["kl"] == pytest.approx(0, abs=1e-6)
    move_weights(technique)
    metrics, found = our_step(technique)

    student = technique.runner.model.network
    guarded = (data.train, EXAMPLES) if data.extra is None else (data.extra, technique._guard._pieces_of(1, EXAMPLES))
    with plain_network(technique), plain_network(starting):
        loss = cross_entropy(*label_logits(student, data.train, EXAMPLES))
        kl = plain_divergence(*(label_logits(each, *guarded)[0] for each in (student, starting.runner.model.network)))
        (loss + 3 * kl).backward()
    assert kl > 1e-3
    assert (metrics["loss"], metrics["kl"]) == pytest.approx((loss.item(), kl.item()), abs=1e-5)
    torch.testing.assert_close(found, gradients(student), atol=1e-5, rtol=1e-4)


def test_a_shared_prefix_is_computed_once_in_both_models(jobs):
    technique = technique_as_built([*jobs["distill"], f"recipes.data.system_prompt={'Add up. ' * 20}"], max_tokens=4096)
    seen = []
    for runner in (technique._teacher.runner, technique.runner):
        runner.model.network.get_input_embeddings().register_forward_hook(
            lambda _, ids, __: seen.append(ids[0].numel())
        )
    metrics, _ = our_step(technique)
    assert len(seen) == 2
    assert seen[0] == seen[1] < metrics["tokens"] - 6 * 160


class LiveBytes(TorchDispatchMode):
    """Records the peak size of the tensors that were made in the block and are still alive."""

    def __init__(self):
        super().__init__()
        self._storages = {}
        self.peak = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        from torch.multiprocessing.reductions import StorageWeakRef

        result = function(*arguments, **options or {})
        self._storages = {ref: size for ref, size in self._storages.items() if not ref.expired()}
        if isinstance(result, torch.Tensor):
            self._storages[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._storages.values()))
        return result


def test_peak_memory_does_not_grow_with_labels_times_vocabulary():
    vocabulary, width, chunk = 4096, 8, 64

    def peak(labels):
        def head():
            hidden, weight = torch.randn(labels, width), torch.randn(vocabulary, width)
            ids = torch.zeros(labels, dtype=torch.long)
            return ChunkedHeadOutput(hidden.requires_grad_(), weight.requires_grad_(), ids, 30.0, chunk, torch.float32)

        student, teacher = head(), head()
        with LiveBytes() as live:
            divergence_loss(student, teacher, DivergenceSettings("jsd", 2.0, cross_entropy_weight=1))[0].backward()
        return live.peak

    few, many = peak(2 * chunk), peak(8 * chunk)
    assert 2 * chunk * vocabulary * 4 < few < 4.5 * chunk * vocabulary * 4
    assert many - few <= 6 * chunk * (3 * width * 4 + 8)  # Each label's two hidden states, one gradient and its id.
