"""Scores the answers: with text metrics, with RL's rewards, and with a judge."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import PurePath
from typing import Literal

import torch

from launcher.recipe.schema.base import BUILTIN
from launcher.recipe.schema.evaluation import Grader
from launcher.recipe.schema.techniques.judge import Judge
from launcher.recipe.schema.techniques.user_code import ACCURACY, TEXT_METRICS
from launcher.support.errors import Failure
from launcher.training.evaluation.classification import MAX_CLASSES, class_scores, label_pair, macro_f1
from launcher.training.evaluation.context import EvaluationContext
from launcher.training.evaluation.intervals import ExampleScores, summarize
from launcher.training.evaluation.results import BASE, MODEL, Row
from launcher.training.evaluation.text_metrics import text_scores
from launcher.training.generation.episodes import Episode, RewardFailure, Score
from launcher.training.rewards.base import Reward, TrainerState, checked_scores
from launcher.training.rewards.judge import JudgeClient, JudgeReward
from launcher.training.rewards.reward_set import load_reward, unique_name
from launcher.training.rewards.rubric import Rubric, parse_verdict
from launcher.training.user_code.builtin_rewards import completion_text
from launcher.training.user_code.sandbox import Sandbox

Outcome = Literal["win", "loss", "tie", "order_dependent"] | RewardFailure
_MAX_FAILED_SHARE = 0.5  # Beyond it, the remaining scores say little about the data.
_POINTS: dict[object, float] = {"win": 1.0, "tie": 0.5, "order_dependent": 0.5, "loss": 0.0}


def _prediction_row(episode: Episode) -> Row:
    """Return an answer in the form that `recipes.evaluation.answers` reads back."""
    prompt = episode.prompt
    turns = prompt.readable_turns
    return {
        "origin": episode.origin,
        "prompt": turns[0]["content"] if prompt.is_text and len(turns) == 1 else turns,
        **({"images": paths} if (paths := prompt.image_paths) else {}),
        "reference": prompt.ground_truth,
        "prediction": completion_text(episode.turns),
        "truncated": episode.truncated,
        "scores": {},
        "columns": prompt.columns,
    }


def _reward_scores(reward: Reward, episodes: list[Episode]) -> list[Score]:
    groups = [[episode] for episode in episodes if not episode.error]
    scores = iter(checked_scores(reward, groups, TrainerState(global_step=0, max_steps=0)))
    return [RewardFailure(episode.error) if episode.error else next(scores) for episode in episodes]


def _outcome_without_judge(first: Episode, second: Episode) -> Outcome | None:
    if error := first.error or second.error:
        return RewardFailure(error)
    return "tie" if completion_text(first.turns) == completion_text(second.turns) else None


def _outcome(as_first: Score, as_second: Score) -> Outcome:
    for verdict in (as_first, as_second):
        if isinstance(verdict, RewardFailure):
            return verdict
    assert isinstance(as_first, float) and isinstance(as_second, float)
    if as_first != -as_second:
        return "order_dependent"
    if as_first == 0:
        return "tie"
    return "win" if as_first > 0 else "loss"


class _PairwiseJudge:
    """Has a judge compare two answers by one rubric. Judges favor a position, so it is asked in both orders."""

    def __init__(self, settings: Judge, concurrency: int) -> None:
        self._rubric = Rubric(settings)
        self._client = JudgeClient(settings, concurrency, parse_verdict)

    def compare(self, pairs: list[tuple[Episode, Episode]]) -> list[Outcome]:
        """Return the outcome for the first answer of each pair."""
        known = [_outcome_without_judge(first, second) for first, second in pairs]
        prompts = []
        for (first, second), outcome in zip(pairs, known, strict=True):
            if outcome is None:
                prompts.append(self._rubric.comparison_prompt(first, second))
                prompts.append(self._rubric.comparison_prompt(second, first))
        verdicts = iter(self._client.scores(prompts))
        return [outcome or _outcome(next(verdicts), next(verdicts)) for outcome in known]


class AnswerScorer:
    """Adds scores to the results. It is built first, so that a reward that cannot be loaded costs no generation."""

    def __init__(self, context: EvaluationContext, sandbox: Sandbox) -> None:
        self._context = context
        self._results = context.results
        self._rewards: dict[tuple[str, str], Reward] = {}  # By source and name.
        self._pairwise_judges: dict[str, _PairwiseJudge] = {}
        resolved = context.resolved
        for name in resolved.rewards:
            short_name, reward = load_reward(name, resolved.pattern, sandbox, key="recipes.evaluation.metrics")
            taken = [*TEXT_METRICS, *(other for _, other in self._rewards)]
            self._rewards["data", unique_name(short_name, taken)] = reward
        if resolved.judge:
            self._add_judge(resolved.judge)

    def _add_judge(self, judge: Grader) -> None:
        mesh = self._context.mesh
        if judge.reward_model:
            from launcher.training.rewards.reward_model import ModelReward

            dtype = torch.bfloat16 if mesh.device.type == "cuda" else torch.float32
            model = ModelReward(self._context.config, judge.reward_model, mesh.device, dtype, key=judge.key)
            self._rewards["judge", "reward_model"] = model
            return
        concurrency = max(1, judge.concurrency // mesh.world_size)
        for rubric in judge.rubric_names:
            name = unique_name(PurePath(rubric.removeprefix(BUILTIN)).stem, [other for _, other in self._rewards])
            settings = judge.model_copy(update={"rubric": rubric})
            self._rewards["judge", name] = JudgeReward(settings, concurrency)
            if judge.pairwise:
                self._pairwise_judges[name] = _PairwiseJudge(settings, concurrency)

    def score(self, answers: dict[str, list[Episode]]) -> None:
        """Score each role's answers. All ranks call it together, with all the answers."""
        self._results.predictions |= {role: list(map(_prediction_row, episodes)) for role, episodes in answers.items()}
        for (source, name), reward in self._rewards.items():
            what = f"The judge on {name}" if source == "judge" else f"The metric {name}"
            for role, episodes in answers.items():
                self._context.phase.name = f"scoring the {role}'s answers by {name}"
                scores = self._context.map_over_ranks(partial(_reward_scores, reward), episodes)
                self._record(source, name, role, scores)
                self._check_failures(what, episodes, scores)
        for role, episodes in answers.items():
            self._add_text_metrics(role, episodes)
        if self._context.labels:
            self._add_label_scores(answers, self._context.labels)
        if BASE in answers:
            for name in self._pairwise_judges:
                self._compare_with_base(name, answers)

    def _record(self, source: str, name: str, role: str, scores: Sequence[Score]) -> None:
        self._results.add(source, name, role, ExampleScores.mean_of(scores))
        for row, score in zip(self._results.predictions[role], scores, strict=True):
            row["scores"][name] = None if isinstance(score, RewardFailure) else score
            if isinstance(score, RewardFailure):
                row.setdefault("errors", {})[name] = score.message

    def _check_failures(self, what: str, episodes: list[Episode], scores: Sequence[object]) -> None:
        """Warn if any answer failed to get a score, and raise Failure if most did."""
        pairs = zip(episodes, scores, strict=True)
        failed = [(episode.origin, score.message) for episode, score in pairs if isinstance(score, RewardFailure)]
        if failed:
            origin, why = failed[0]
            line = f"{what} failed for {len(failed):,} of {len(episodes):,} answers, first at {origin}: {why[:300]}"
            if len(failed) > _MAX_FAILED_SHARE * len(episodes):
                raise Failure(f"{line.rstrip('.')}. Fix that and run it again: the answers are kept.")
            self._context.warn_once(f"{line.rstrip('.')}. They are left out, and not scored 0.")

    def _add_text_metrics(self, role: str, episodes: list[Episode]) -> None:
        for metric in (name for name in self._context.resolved.metrics if name in TEXT_METRICS):
            values = [text_scores(metric, completion_text(each.turns), each.prompt.ground_truth) for each in episodes]
            for name in values[0]:
                scores = [None if each.error else value[name] for each, value in zip(episodes, values, strict=True)]
                self._record("data", name, role, scores)

    def _add_label_scores(self, answers: dict[str, list[Episode]], labels: list[str]) -> None:
        """Add accuracy and macro F1 ahead of the other scores, and the scores of each class."""
        results = self._results
        earlier = results.scores
        results.scores = {}
        taken = [name for _, name in earlier]  # A user's function keeps its name.
        accuracy = unique_name(ACCURACY, taken)
        failed = {index for episodes in answers.values() for index, each in enumerate(episodes) if each.error}
        scored = {}
        for role, episodes in answers.items():
            pairs = [label_pair(completion_text(each.turns), each.prompt.ground_truth) for each in episodes]
            right = [None if index in failed else float(pair[0] == pair[1]) for index, pair in enumerate(pairs)]
            self._record("data", accuracy, role, right)
            scored[role] = [pair for index, pair in enumerate(pairs) if index not in failed]
        seen = {label for pairs in scored.values() for pair in pairs for label in pair}
        labels = [label for label in labels if label in seen]
        if len(labels) > MAX_CLASSES:
            self._context.warn_once(f"There are over {MAX_CLASSES:,} different labels, so no class gets its own score.")
        elif labels:
            results.classification = {"labels": labels, MODEL: None, BASE: None}
            for role, pairs in scored.items():
                by_class = results.classification[role] = class_scores(pairs, labels)
                f1 = macro_f1(by_class["per_class"], results.scores["data", accuracy][role])
                results.add("data", unique_name("macro_f1", taken), role, f1)
        results.scores |= earlier

    def _compare_with_base(self, name: str, answers: dict[str, list[Episode]]) -> None:
        self._context.phase.name = f"comparing the answers by {name}"
        pairs = list(zip(answers[MODEL], answers[BASE], strict=True))
        outcomes = self._context.map_over_ranks(self._pairwise_judges[name].compare, pairs)
        for row, outcome in zip(self._results.predictions[MODEL], outcomes, strict=True):
            row.setdefault("pairwise", {})[name] = outcome.message if isinstance(outcome, RewardFailure) else outcome
        self._check_failures(f"The pairwise {name}", answers[MODEL], outcomes)
        points = ExampleScores.mean_of([_POINTS.get(outcome) for outcome in outcomes])
        summary = summarize(points, None, self._context.settings.confidence)
        counts = Counter(outcomes)
        comparison = {
            "rubric": name,
            "examples": summary["examples"],
            "unscored": summary["unscored"],
            "wins": counts["win"],
            "ties": counts["tie"] + counts["order_dependent"],
            "losses": counts["loss"],
            "order_dependent": counts["order_dependent"],
            "win_rate": summary["model"],
        }
        self._results.pairwise.append(comparison)
