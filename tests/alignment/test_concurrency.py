"""Tools and rewards run beside each other and beside generation. Each test would time out if they took turns."""

import json
from contextlib import ExitStack, closing, nullcontext
from types import SimpleNamespace

import pytest
import torch

from launcher.data.examples import Example, TokenSequence
from launcher.data.formats.prompts import Prompt
from launcher.data.tokenization.chat_template import load_template
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.compose import load
from launcher.training.generation.generator import Completion
from launcher.training.objectives.base import ListDataset
from launcher.training.rollouts import collector, sampler
from launcher.training.user_code import pool
from tests.support.helpers import wait_until

pytestmark = pytest.mark.slow
USER_CODE = '''
import contextlib, io, os, random, signal, socket, time, uuid
from pathlib import Path

FOLDER = Path(__file__).parent / "calls"

def meet(count: int) -> str:
    """Wait until this many calls have begun. It uses what belongs to a whole process.

    Args:
        count: How many.
    """
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        (FOLDER / uuid.uuid4().hex).touch()
        while len(list(FOLDER.iterdir())) < count:
            time.sleep(0.01)
        print(random.random())
    return printed.getvalue()

class Room:
    def reset(self, **_):
        self.met, self.socket = False, socket.socket()  # No copy can be made of it.

    def meet(self, count: int) -> str:
        """Wait for the others, or end the process if there are none.

        Args:
            count: How many.
        """
        if not count:
            os._exit(3)
        self.met = True
        return meet(count)

    def get_reward(self):
        return float(self.met)

def scored(completions, **_):
    (FOLDER / uuid.uuid4().hex).touch()
    return [1.0] * len(completions)
'''


def meeting(count):
    return f"<tool_call>{json.dumps({'name': 'meet', 'arguments': {'count': count}})}</tool_call>"


class Scripted:
    """A generator whose `answer(turn, index)` gives each text."""

    generating = nullcontext

    def __init__(self, tokenizer, answer, overlaps_training):
        self._tokenizer, self._answer, self._turn = tokenizer, answer, 0
        self.overlaps_training = overlaps_training

    def stream(self, requests, sampling):
        self._turn += 1
        for index in range(len(requests)):
            yield Completion(index, self._tokenizer.ids(self._answer(self._turn, index) + "<|im_end|>"), [])

    def close(self):
        pass


@pytest.fixture
def calls(tmp_path):
    (tmp_path / "mine.py").write_text(USER_CODE)
    (tmp_path / "calls").mkdir()
    return lambda: len(list((tmp_path / "calls").iterdir()))


@pytest.fixture
def collecting(grpo, tmp_path, calls, monkeypatch):
    """Collect two groups of three, with the real collector around a scripted generator."""
    prompt = Prompt([{"role": "user", "content": "Q"}], [], {}, "1", True).to_bytes()
    tokens = TokenSequence(torch.ones(4).int().numpy(), torch.zeros(4).bool().numpy())
    prompts = ListDataset([Example((tokens,), "here", extra=prompt)] * 2)
    rank_info = SimpleNamespace(local_world_size=1)
    mesh = SimpleNamespace(rank_info=rank_info, own_indices=range, all_gather_dict=dict)

    def start(answer, technique, *settings, overlaps_training=False):
        settings = ["max_new_tokens=200", "timeout_seconds=30", *settings]
        own = (f"recipes.technique.{each}".replace("FOLDER", str(tmp_path)) for each in settings)
        config = load([*grpo, f"technique={technique}", *own])
        generator = Scripted(load_template(TokenizerFiles.of(config)).tokenizer, answer, overlaps_training)
        monkeypatch.setattr(sampler, "_create_generator", lambda *_: generator)
        data, schedule = SimpleNamespace(train=prompts, val=None), SimpleNamespace(total_steps=1)
        context = SimpleNamespace(config=config, mesh=mesh, data=data, schedule=schedule)
        runner = SimpleNamespace(context=context, source=SimpleNamespace(stop_token_ids=list))
        rollouts = collector.RolloutCollector(context, runner, config.recipes.technique)
        return stack.enter_context(closing(rollouts)).collecting(prompts, [0, 1], 1, 3, None)

    with ExitStack() as stack:
        yield start


def episodes_of(collection):
    with collection as groups:
        pass
    return [episode for group in groups for episode in group]


def results_of(collection):
    return [episode.turns[1]["content"] for episode in episodes_of(collection)]


def all_meet(count):
    return lambda turn, index: meeting(count) if turn == 1 else "1"


@pytest.mark.parametrize("tools", ["tools=FOLDER/mine.py:meet", "environment=FOLDER/mine.py:Room"])
def test_all_episodes_call_their_tools_at_once_and_get_what_they_would_in_turn(collecting, tools):
    together = results_of(collecting(all_meet(6), "mtrl", tools))
    assert len(set(map(float, together))) == 6
    assert together == results_of(collecting(all_meet(1), "mtrl", tools, "tool_concurrency=1"))


def test_a_tool_runs_while_other_episodes_are_generated(collecting, calls):
    def answer(turn, index):
        if turn == 1 and index:
            wait_until(calls, "the first episode's tool")
        return meeting(1) if turn == 1 else "1"

    assert [each.tool_errors for each in episodes_of(collecting(answer, "mtrl", "tools=FOLDER/mine.py:meet"))] == [
        0
    ] * 6


def test_a_group_is_scored_while_the_next_is_generated(collecting, calls):
    def answer(turn, index):
        if index == 3:
            wait_until(calls, "the first group's reward")
        return "1"

    assert [each.reward for each in episodes_of(collecting(answer, "rlvr", "rewards=FOLDER/mine.py:scored"))] == [1] * 6


def test_servers_generate_while_the_model_trains(collecting, tmp_path):
    def answer(turn, index):
        wait_until((tmp_path / "training").exists, "training")
        return "#### 1"

    with collecting(answer, "rlvr", overlaps_training=True) as groups:
        (tmp_path / "training").touch()
    assert [each.reward for group in groups for each in group] == [1] * 6


def test_an_error_in_background_generation_reaches_the_trainer(collecting):
    with pytest.raises(ZeroDivisionError):
        episodes_of(collecting(lambda turn, index: 1 / 0, "rlvr", overlaps_training=True))


NOTES = '''
NOTES = []

def meet(count: int) -> str:
    """Note a number.

    Args:
        count: The number.
    """
    NOTES.append(count)
    return str(len(NOTES))

def noted(completions, **_):
    return [float(len(NOTES))] * len(completions)
'''


def test_tools_and_rewards_that_share_a_module_variable_run_in_order_in_one_process(
    collecting, tmp_path, caplog, monkeypatch
):
    def answer(turn, index):
        return meeting(1) if turn == 1 or (turn == 2 and index >= 3) else "1"

    stream = Scripted.stream
    monkeypatch.setattr(Scripted, "stream", lambda *arguments: reversed(list(stream(*arguments))))
    (tmp_path / "notes.py").write_text(NOTES)
    episodes = episodes_of(collecting(answer, "mtrl", "tools=FOLDER/notes.py:meet", "rewards=FOLDER/notes.py:noted"))
    assert [each.turns[1]["content"] for each in episodes] == list("123456")
    assert [each.reward for each in episodes] == [9] * 6
    assert "NOTES in notes.py may keep state" in caplog.text


def test_a_crash_costs_only_its_own_episode(collecting):
    def answer(turn, index):
        return meeting(int(index != 1)) if turn == 1 else "1"

    episodes = episodes_of(collecting(answer, "mtrl", "environment=FOLDER/mine.py:Room"))
    assert [each.reward for each in episodes] == [1, None, 1, 1, 1, 1]
    assert "environment was lost" in episodes[1].error


def test_a_reward_gets_the_environments_themselves(collecting, tmp_path):
    reward = (
        "def f(**columns):\n    return [2.0 * (e.met and e.socket.fileno() > 0) for e in columns['environments']]\n"
    )
    (tmp_path / "reward.py").write_text(reward)
    collection = collecting(all_meet(2), "mtrl", "environment=FOLDER/mine.py:Room", "rewards=FOLDER/reward.py:f")
    assert [each.reward for each in episodes_of(collection)] == [3] * 6


@pytest.mark.parametrize("allowed", [1, 3])
def test_code_that_only_some_processes_can_load_runs_in_those(collecting, tmp_path, caplog, allowed):
    limit = f"taken = len(list(FOLDER.parent.glob('lock*')))\n(FOLDER.parent / f'lock{{taken % {allowed}}}').mkdir()\n"
    (tmp_path / "mine.py").write_text(USER_CODE + limit)
    episodes = episodes_of(collecting(all_meet(1), "mtrl", "environment=FOLDER/mine.py:Room"))
    assert [each.reward for each in episodes] == [1] * 6
    assert caplog.text.count("another process cannot load them: FileExistsError") == 1


def test_the_processes_stay_within_the_host_s_memory(collecting, tmp_path, monkeypatch):
    monkeypatch.setattr(pool.psutil, "virtual_memory", lambda: SimpleNamespace(available=2**20))
    (tmp_path / "mine.py").write_text(USER_CODE.replace("print(random.random())", "print(os.getpid())"))
    assert len(set(results_of(collecting(all_meet(1), "mtrl", "environment=FOLDER/mine.py:Room")))) == 1
