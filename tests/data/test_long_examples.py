"""Examples with thousands of turns or millions of tokens: the same result as the plain way, in linear work."""

import random

import pytest

from launcher.data.files.limits import BadRecord
from launcher.data.formats.items import text_chunks
from launcher.data.formats.stats import Origin
from launcher.data.prepare import prepare
from launcher.data.tokenization import answer_spans
from launcher.data.tokenization.chat_template import ChatTemplate, load_template
from launcher.data.tokenization.rendering import Renderer
from launcher.data.tokenization.tokenizer import TokenizerFiles
from tests.data.support import FAMILIES, TOOLS, assistant, call, result, system, user
from tests.support.tiny import CHAT_TEMPLATE

NUMBERED = CHAT_TEMPLATE.replace("{{ message['content'] }}", "{{ loop.index }}. {{ message['content'] }}")
FORGETFUL = CHAT_TEMPLATE.replace("in messages", "in messages[-50:]")
UNLIMITED = 10**9


def trace(answers, seed=0, *, tools=0.0, reasoning=0.0, untrained=0.0):
    """A conversation in which an answer calls a tool, reasons or is not trained with these chances."""
    draw = random.Random(seed)
    turns = [system("Be brief."), user("Start.")]
    for number in range(answers):
        text = f"Step {number} " + "word " * draw.randrange(5) + "done."
        more = {"reasoning_content": f"Thought {number}."} if draw.random() < reasoning else {}
        if draw.random() < untrained and number < answers - 1:
            more["weight"] = 0
        if draw.random() < tools:
            identity = f"call{number:05}"
            turns += [assistant("", tool_calls=[call(text, identity)], **more), result(f"Result {number}", identity)]
            continue
        if not more and draw.random() < untrained:
            more["loss_parts"] = [(f"Step {number} ", False), (text.split(" ", 2)[2], True), ("", True)]
        turns += [assistant(text, **more), user(f"Go on {number}.")]
    return turns


@pytest.fixture
def render(configure, family_model, monkeypatch):
    """Renders a conversation, and also returns how many characters the template wrote for it."""
    written = []
    plain_render = ChatTemplate.render

    def counting(*arguments, **options):
        written.append(len(text := plain_render(*arguments, **options)))
        return text

    monkeypatch.setattr(ChatTemplate, "render", counting)

    def render(turns, family="qwen2_5", template=None, max_characters=UNLIMITED):
        config = configure("unused", model=family_model(family), template=template)
        renderer = Renderer(load_template(TokenizerFiles.of(config)), max_characters)
        written.clear()
        has_calls = any("tool_calls" in turn for turn in turns)
        rendered = renderer.render(turns, TOOLS if has_calls else [], {})
        return (rendered.texts, set(rendered.notes), rendered.is_truncated), sum(written)

    return render


KINDS = {
    "chat": {},
    "agent": {"tools": 0.95, "reasoning": 0.9},
    "mixed": {"tools": 0.5, "reasoning": 0.05, "untrained": 0.2},
}
QUICK = {("qwen3", "agent"), ("qwen3", "mixed"), ("llama3_1", "chat"), ("gptoss", "agent"), ("mistral_v3", "mixed")}


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        pytest.param(family, kind, marks=() if (family, kind) in QUICK else pytest.mark.full)
        for family in FAMILIES
        for kind in KINDS
    ],
)
def test_excerpts_give_what_rendering_all_history_gives(render, monkeypatch, family, kind):
    turns = trace(80, seed=len(family), **KINDS[kind])
    from_excerpts = render(turns, family)[0]
    limit = len(from_excerpts[0][-1].text) * 3 // 4
    truncated = render(turns, family, max_characters=limit)[0]
    monkeypatch.setattr(answer_spans, "_WHOLE_ANSWERS", UNLIMITED)
    assert from_excerpts == render(turns, family)[0]
    assert truncated == render(turns, family, max_characters=limit)[0]


def test_a_template_that_depends_on_all_history_is_rendered_whole(render):
    (texts, _, _), _ = render(trace(40), template=NUMBERED)
    answers = [texts[0].text[start:end] for start, end in texts[0].spans]
    assert [answer.split(" done")[0].split()[:3] for answer in answers] == [
        [f"{3 + 2 * number}.", "Step", str(number)] for number in range(40)
    ]


def test_a_template_that_drops_old_turns_is_caught_among_many(render):
    with pytest.raises(BadRecord, match="leaves out part of turn 1 "):
        render(trace(40, untrained=1.0), template=FORGETFUL)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("qwen2_5", {}), ("qwen3", {"tools": 1.0, "reasoning": 1.0}), ("qwen2_5", {"tools": 0.5, "untrained": 1.0})],
)
def test_four_times_the_turns_take_about_four_times_the_work(render, family, kind):
    short, long = (render(trace(answers, **kind), family)[1] for answers in (100, 400))
    assert long < 5 * short


def test_endless_rewriting_is_refused(render, monkeypatch):
    monkeypatch.setattr(answer_spans, "MAX_ANSWERS_RENDERED_WHOLE", 20)
    assert render(trace(20, reasoning=1.0), "qwen3")
    with pytest.raises(BadRecord, match="keeps rewriting"):
        render(trace(21, reasoning=1.0), "qwen3")


def test_one_huge_text_is_cut_between_words_and_loses_nothing():
    text = "some words here " * 20_000
    chunks = [chunk.text for _, chunk in text_chunks([(Origin(0, 1), text), (Origin(0, 2), text)])]
    assert "".join(chunks) == 2 * text
    assert all(chunk.startswith(" ") and len(chunk) <= 2**16 for chunk in chunks[1:])


@pytest.mark.full
def test_a_conversation_of_four_million_tokens_becomes_one_example(configure):
    turns = [turn for number in range(2000) for turn in (user(f"{number} " + "x" * 2000), assistant("Seen."))]
    (example,) = prepare(configure([{"messages": turns}], max_length=2**22)).train
    (tokens,) = example.sequences
    assert len(tokens.ids) > 4_000_000
    assert tokens.loss_mask.sum() == 2000 * (len("Seen.") + 1)


def test_a_sample_shows_both_ends_of_a_huge_example(report):
    turns = [user("Für " + "x" * 2**18 + " the end?"), assistant("Sí."), user("And?"), assistant("No.")]
    (sample,) = report([{"messages": turns}], max_length=2**19)["samples"]
    assert sample["text"].startswith("<|im_start|>user\nFür xx") and "tokens are not shown]xx" in sample["text"]
    assert len(sample["text"]) < 10_000
    assert sample["trained_text"] == "Sí.<|im_end|>No.<|im_end|>"
