"""Other tools' formats give, under every technique, what the same conversation gives in OpenAI's."""

import json
import shlex

import pytest

from launcher.data.evaluation import EvaluationData
from launcher.data.formats.prompts import Prompt
from launcher.data.prepare import examine
from launcher.recipe.compose import load
from launcher.support.errors import Refusal
from tests.data.support import TOOLS, WEATHER, assistant, call, result, system, user
from tests.support.helpers import write_jsonl

SCHEMA = WEATHER["parameters"]
NAMED = {"name": "weather", "description": WEATHER["description"]}
PARIS, ROME = {"city": "Paris"}, {"city": "Rome"}
SUNNY, RAINY = '{"sky": "sunny"}', '{"sky": "rainy"}'
OPENAI = {
    "tools": TOOLS,
    "messages": [
        system("S"),
        user("Q"),
        assistant("Wait.", reasoning_content="Look.", tool_calls=[call("Paris", "a"), call("Rome", "b")]),
        result(SUNNY, "a"),
        result(RAINY, "b"),
        assistant("A"),
    ],
}
BEDROCK = {
    "schemaVersion": "bedrock-conversation-2024",
    "system": [{"text": "S"}, {"cachePoint": {"type": "default"}}],
    "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}], "toolChoice": {"auto": {}}},
    "messages": [
        user([{"text": "Q"}]),
        assistant(
            [
                {"reasoningContent": {"reasoningText": {"text": "Look.", "signature": "x"}}},
                {"text": "Wait."},
                {"toolUse": {"toolUseId": "a", "name": "weather", "input": PARIS}},
                {"toolUse": {"toolUseId": "b", "name": "weather", "input": ROME}},
            ]
        ),
        user(
            [
                {"toolResult": {"toolUseId": "a", "content": [{"json": {"sky": "sunny"}}]}},
                {"toolResult": {"toolUseId": "b", "content": [{"text": RAINY}]}},
            ]
        ),
        assistant([{"text": "A"}]),
    ],
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}],
    "tools": [NAMED | {"input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}],
    "messages": [
        user("Q"),
        assistant(
            [
                {"type": "thinking", "thinking": "Look.", "signature": "x"},
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": "a", "name": "weather", "input": PARIS},
                {"type": "tool_use", "id": "b", "name": "weather", "input": ROME},
            ]
        ),
        user(
            [
                {"type": "tool_result", "tool_use_id": "a", "content": SUNNY},
                {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": RAINY}]},
            ]
        ),
        assistant([{"type": "text", "text": "A"}]),
    ],
}
GEMINI_SCHEMA = {"type": "OBJECT", "properties": {"city": {"type": "STRING", "description": "Where"}}}
GEMINI = {
    "systemInstruction": {"role": "system", "parts": [{"text": "S"}]},
    "tools": [{"functionDeclarations": [NAMED | {"parameters": GEMINI_SCHEMA}]}],
    "contents": [
        {"parts": [{"text": "Q"}]},
        {
            "role": "model",
            "parts": [
                {"text": "Look.", "thought": True},
                {"text": "Wait."},
                {"functionCall": {"name": "weather", "args": PARIS}, "thoughtSignature": "x"},
                {"function_call": {"name": "weather", "args": ROME}},
            ],
        },
        {
            "role": "user",
            "parts": [{"functionResponse": {"name": "weather", "response": json.loads(sky)}} for sky in (SUNNY, RAINY)],
        },
        {"role": "model", "parts": [{"text": "A"}]},
    ],
}
LANGCHAIN_CALLS = [
    {"name": "weather", "args": PARIS, "id": "a", "type": "tool_call"},
    {"name": "weather", "args": ROME, "id": "b", "type": "tool_call"},
]
LANGCHAIN_CALLING = {
    "content": ANTHROPIC["messages"][1]["content"][1:],
    "additional_kwargs": {"reasoning_content": "Look."},
    "tool_calls": LANGCHAIN_CALLS,
    "invalid_tool_calls": [],
}
LANGCHAIN = {
    "tools": TOOLS,
    "messages": [
        {"type": "system", "content": "S"},
        {"type": "human", "data": {"content": "Q", "type": "human"}},
        {"type": "ai", "data": LANGCHAIN_CALLING},
        {"type": "tool", "data": {"content": SUNNY, "tool_call_id": "a"}},
        {"lc": 1, "type": "constructor", "kwargs": {"type": "tool", "content": RAINY, "tool_call_id": "b"}},
        {"type": "ai", "content": "A"},
    ],
}
CALLS_AS_TEXT = [json.dumps({"name": "weather", "arguments": city}) for city in (PARIS, ROME)]
SWIFT = {
    "tools": json.dumps(TOOLS),
    "messages": [
        system("S"),
        user("Q"),
        assistant("<think>\nLook.\n</think>\n\nWait."),
        *({"role": "tool_call", "content": text} for text in CALLS_AS_TEXT),
        *({"role": "tool_response", "content": sky} for sky in (SUNNY, RAINY)),
        assistant("A"),
    ],
}


def typed(role, *parts):
    content = [{"type": kind, "value": value} for kind, value in parts]
    return {"role": role, "content": content, "loss_weight": float(role == "assistant")}


LLAMA_FACTORY = {
    "tools": json.dumps(TOOLS),
    "messages": [
        typed("system", ("text", "S")),
        typed("user", ("text", "Q")),
        typed("assistant", ("reasoning", "Look."), ("text", "Wait."), *(("tool_call", text) for text in CALLS_AS_TEXT)),
        typed("tool", ("text", SUNNY)),
        typed("tool", ("text", RAINY)),
        typed("assistant", ("text", "A")),
    ],
}
WITH_TOOLS = {
    "bedrock": BEDROCK,
    "anthropic": ANTHROPIC,
    "gemini": GEMINI,
    "langchain": LANGCHAIN,
    "swift": SWIFT,
    "llama_factory": LLAMA_FACTORY,
}
PASSAGE = "The ferry leaves at nine."
CHAT = [user("Q0"), assistant("A0"), user("Q"), assistant("A")]


def reply(text, rank=None, *replies, role="assistant", **more):
    return {"role": role, "text": text, "rank": rank, "replies": list(replies), **more}


FOLLOW_UP = reply("Q", None, reply("B", 1), reply("A", 0, reply("Unanswered", role="prompter")), role="prompter")
ANSWERS = [
    reply("Spam", 0, deleted=True),
    reply("Unranked"),
    reply("A0", 1, reply("Other", role="prompter"), FOLLOW_UP),
]
TREE = {"message_tree_id": "t", "tree_state": "ready", "prompt": reply("Q0", None, *ANSWERS, role="prompter")}


@pytest.fixture
def prompts(family_model, tmp_path):
    """The prompts that RL or an evaluation reads, each with its tokens."""

    def prompts(records, technique, *overrides, scorer="exact_match"):
        path = write_jsonl(tmp_path / "prompts.jsonl", records) if isinstance(records, list) else records
        key = "recipes.evaluation.metrics" if technique == "evaluate" else "recipes.technique.rewards"
        given = [f"technique={technique}", f"model={family_model('qwen3')}", f"recipes.data.train={path}"]
        config = load([*given, f"{key}={scorer}", *overrides])
        split = EvaluationData.of(config).prompts if technique == "evaluate" else examine(config).train
        return [(Prompt.of(example), example.sequences[0].ids.tolist()) for example in split.examples]

    return prompts


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_tools_and_reasoning_are_trained_as_in_openais_format(report, family_model, name):
    found, expected = (report([given], model=family_model("qwen3")) for given in (WITH_TOOLS[name], OPENAI))
    assert (found["texts"], found["trained"], found["said"]) == (expected["texts"], expected["trained"], "")
    assert all(text in found["trained"][0] for text in ("Look.", "Wait.", '{"city": "Paris"}', '{"city": "Rome"}'))


@pytest.mark.parametrize("technique", ["rlvr", "evaluate"])
@pytest.mark.parametrize("name", WITH_TOOLS)
def test_prompts_have_the_tools_and_the_history(prompts, name, technique):
    ((prompt, ids),), ((_, expected),) = (prompts([given], technique) for given in (WITH_TOOLS[name], OPENAI))
    assert (ids, prompt.tools, prompt.ground_truth) == (expected, TOOLS, "A")


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("rounds", {"conversation": [{"human": "Q0", "assistant": "A0"}, {"human": "Q", "assistant": "A"}]}),
        ("rounds", {"conversation": [{"system": "", "input": "Q0", "output": "A0"}, {"input": "Q", "output": "A"}]}),
        ("open_assistant", TREE),
    ],
)
def test_rounds_and_trees_are_conversations(report, prompts, name, record):
    found = report([record])
    assert (found["format"], found["texts"], found["said"]) == (name, report([{"messages": CHAT}])["texts"], "")
    for technique in ("rlvr", "evaluate"):
        ((prompt, _),) = prompts([record], technique)
        assert (prompt.turns, prompt.ground_truth) == (CHAT[:-1], "A")


def test_each_instance_of_a_task_is_an_example(report, prompts):
    instances = [{"input": "1", "output": "One"}, {"input": "", "output": "Two"}]
    task = {"id": "t", "name": "spell", "instruction": "Spell", "instances": instances, "is_classification": False}
    found = report([task])
    same = [{"prompt": "Spell\n\n1", "completion": "One"}, {"prompt": "Spell", "completion": "Two"}]
    assert (found["records"], found["texts"], found["said"]) == (1, report(same)["texts"], "")
    assert [prompt.ground_truth for prompt, _ in prompts([task], "rlvr")] == ["One", "Two"]


def candidate(text, label):
    return {"content": [{"text": text}], "preferenceLabel": label}


def completion(text, score):
    return {"score": score, "completion": {"role": "model", "parts": [{"text": text}]}}


CANDIDATES = {"role": "assistant", "candidates": [candidate("B", "non-preferred"), candidate("A", "preferred")]}
CONTENTS = [{"role": "model" if turn is CHAT[1] else "user", "parts": [{"text": turn["content"]}]} for turn in CHAT[:3]]
OTHER = [*CHAT[:-1], assistant("B")]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*CHAT[:-1], CANDIDATES]},
        {"contents": CONTENTS, "completions": [completion("B", 0), completion("A", 1.0)]},
        {"messages": CHAT, "rejected_response": "B"},
        {"messages": CHAT, "rejected_messages": OTHER},
        {"chosen_messages": CHAT, "rejected_messages": OTHER},
        {"history": [["Q0", "A0"]], "query": "Q", "response": "A", "rejected_response": "B"},
        {
            "conversation": [{"human": "Q0", "assistant": "A0"}, {"human": "Q", "assistant": "A"}],
            "rejected_response": "B",
        },
        TREE,
    ],
)
def test_pairs(report, prompts, record):
    found, expected = (report([each], technique="dpo") for each in (record, {"chosen": CHAT, "rejected": OTHER}))
    assert (found["texts"], found["trained"]) == (expected["texts"], ["A<|im_end|>", "B<|im_end|>"])
    assert report([record])["texts"] == expected["texts"][:1]
    for technique in ("rlvr", "evaluate"):
        ((prompt, _),) = prompts([record], technique)
        assert (prompt.turns, prompt.ground_truth) == (CHAT[:-1], "A")


def test_a_pair_keeps_its_tools(report, family_model):
    record = BEDROCK | {"messages": [*BEDROCK["messages"][:-1], CANDIDATES]}
    chosen, rejected = report([record], technique="dpo", model=family_model("qwen2_5"))["texts"]
    assert all("Tells the weather" in text and RAINY in text for text in (chosen, rejected))


def test_a_tree_with_nothing_ranked_gives_no_pair(report):
    lone = {"prompt": reply("Q", None, reply("A"), role="prompter")}
    found = report([lone, TREE], technique="dpo")
    assert (found["examples"], found["dropped"]) == (1, 1) and "no two answers" in found["said"]


def test_results_without_ids_go_to_the_calls_of_their_names(report, family_model):
    calls = [{"functionCall": {"name": name, "args": {}}} for name in ("tide", "wind")]
    results = [{"functionResponse": {"name": name, "response": {"of": name}}} for name in ("wind", "tide")]
    contents = [CONTENTS[0], {"role": "model", "parts": calls}, {"parts": results}, CONTENTS[1]]
    (text,) = report([{"contents": contents}], model=family_model("llama3_1"))["texts"]  # It takes one call a turn.
    assert text.index('"name": "tide"') < text.index('of\\": \\"tide') < text.index('"name": "wind"')


def test_named_columns_win_over_a_format(report):
    record = {"query": "Q", "response": "A", "rejected_response": "B"}
    assert report([record], columns={"completion": "rejected_response"})["trained"] == ["B<|im_end|>"]


@pytest.mark.parametrize("technique", ["rlvr", "evaluate"])
@pytest.mark.parametrize("reference", [{"solution": "8"}, {"answer": "8", "solution": "6 + 2"}, {"x": {"value": "8"}}])
def test_a_built_in_scorer_gets_the_answer_out_of_an_object(prompts, technique, reference):
    ((prompt, _),) = prompts([{"messages": [user("Q")], "reference_answer": reference}], technique)
    assert (prompt.ground_truth, prompt.columns) == ("8", {"reference_answer": reference})


def test_an_unclear_object_is_only_for_the_users_own_scorer(prompts, tmp_path):
    record = {"messages": [user("Q")], "reference_answer": {"x": 1, "y": 2}}
    with pytest.raises(Refusal, match="the right answer is an object, and exact_match cannot tell"):
        prompts([record], "rlvr")
    (tmp_path / "own.py").write_text("def score(): pass")
    assert prompts([record], "rlvr", scorer=f"{tmp_path}/own.py:score")[0][0].ground_truth == {"x": 1, "y": 2}


def test_a_table_of_labels_is_read_for_rl_and_counted(prompts, configure, tmp_path):
    (tmp_path / "a.csv").write_text("text,category\nLost card,card\nNew card,card\nLow rate,rate\n")
    assert [prompt.ground_truth for prompt, _ in prompts(tmp_path / "a.csv", "rlvr")] == ["card", "card", "rate"]
    whole, limited = (examine(configure(tmp_path / "a.csv", limit=limit)) for limit in (3, 2))
    assert whole.train.stats.labels == {"card": 2, "rate": 1} and "all have" not in str(whole.warnings)
    assert "keeps the first 2 records, and all have the label card" in str(limited.warnings)


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": "Q", "context": "C", "completion": "A"}, "Q\n\nC"),
        ({"prompt": [user("Q")], "context": ["C", "D"], "completion": "A"}, "Q\n\nC\n\nD"),
        ({"prompt": f"{PASSAGE} Q", "context": PASSAGE, "completion": "A"}, f"{PASSAGE} Q"),
        ({"prompt": "Spell the word", "context": "word", "completion": "A"}, "Spell the word\n\nword"),
        ({"query": "Q", "context": "C", "response": "A"}, "Q\n\nC"),
        ({"instruction": "Q", "input": "I", "context": "C", "output": "A"}, "Q\n\nI\n\nC"),
        ({"prompt": "Q\r\nR", "completion": "A"}, "Q\r\nR"),
    ],
)
def test_the_whole_prompt_reaches_the_model_as_written(report, prompts, record, prompt):
    found = report([record])
    assert found["texts"][0].startswith(f"<|im_start|>user\n{prompt}<|im_end|>") and not found["said"]
    assert prompts([record], "rlvr")[0][0].turns == [user(prompt)]


def test_an_rl_prompt_with_chat_markers_is_warned_of(report):
    found = report([{"prompt": "<|im_start|>user\nQ ####", "answer": 1}], technique="rlvr")
    assert "holds <|im_start|>, which the model reads as that special token" in found["said"]


def test_text_that_ends_in_eos_and_a_newline_gets_no_second_one(report):
    assert report([{"text": "Done.<|im_end|>\n"}])["texts"] == ["Done.<|im_end|>\n"]


@pytest.mark.parametrize("technique", ["sft", "dpo", "rlvr"])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user("<video>What?"), assistant("A")], "videos": ["a.mp4"]},
        {"question": "What?", "answer": "A", "audio": "a.wav"},
        {"messages": [user("What?") | {"videos": ["a.mp4"]}, assistant("A")]},
        {"messages": [user([{"video": {"format": "mp4"}}, {"text": "What?"}]), assistant("A")]},
        {"messages": [user([{"type": "audio_url", "value": "a.wav"}]), assistant("A")]},
        {"contents": [{"parts": [{"fileData": {"fileUri": "a.pdf"}}]}]},
        {
            "messages": [
                user([{"type": "tool_result", "content": [{"type": "document", "source": {}}]}]),
                assistant("A"),
            ]
        },
    ],
)
def test_other_media_are_refused(refusal, record, technique):
    assert "audio, video and documents are not supported" in refusal([record], technique=technique)


def test_text_beside_an_image_is_trained_only_if_it_is_named_and_stands_alone(report, refusal):
    record, named = {"question": "Price?", "answer": "A", "image": "a.png"}, {"prompt": "question"}
    assert "Columns not used: image" in report([record], columns=named)["said"]
    assert "has no vision tower" in refusal([record | {"question": "<image>Price?"}], columns=named)
    assert report([{"messages": CHAT, "images": []}])["examples"] == 1


@pytest.mark.parametrize(
    ("record", "told"),
    [
        ({"messages": [user("Q"), assistant("", tool_calls=[{"name": "f", "params": PARIS}])]}, "Rename params"),
        ({"messages": [user("Q"), assistant([{"type": "redacted_thinking", "data": "x"}])]}, "redacted_thinking"),
        ({"messages": [user("Q"), assistant([{"reasoningContent": {"redactedContent": "x"}}])]}, "is redacted"),
        (
            {"messages": [user([{"type": "tool_use", "name": "f"}]), assistant("A")]},
            "only an assistant's turn can hold",
        ),
        ({"messages": [user("Q"), CANDIDATES, user("Q"), assistant("A")]}, "Only a conversation's last turn"),
        ({"messages": [user("Q"), {"candidates": [candidate("A", "preferred")] * 2}]}, "one marked non-preferred"),
        ({"messages": [system("S") | {"tools": "[{}]"}, *CHAT]}, "Move it to the record's own"),
        ({"message_id": "m", "parent_id": None, "role": "prompter", "text": "Q"}, "file of whole trees"),
    ],
)
def test_what_cannot_be_honoured_is_refused(refusal, record, told):
    assert told in refusal([record])


def test_a_turns_unknown_keys_are_reported(report):
    assert (
        "Turn keys not used: keep"
        in report([{"messages": json.dumps([user("Q"), assistant("A", keep=False)])}])["said"]
    )
    said = report([{"messages": [system("S"), *CHAT], "system": "Other", "history": [["Q", "A"]]}])["said"]
    assert "The column system is not used" in said and "Columns not used: history" in said


@pytest.mark.parametrize(
    "bookkeeping",
    [
        {"name": "knot_names"},
        {"tree_state": "In progress"},
        {"TicketID": "Case number one"},
        {"outcome": "Finished"},
        {"answer_status": "Not sent"},
        {"opened": "2024-01-01 10:00"},
        {"stars": 4},
        {"Closed": "Not started yet"},
        {"状态": "已完成"},
    ],
)
def test_no_suggestion_trains_on_an_id_or_a_status(refusal, bookkeeping):
    suggested = shlex.split(refusal([bookkeeping | {"body": "My card is lost"}]).partition("such as ")[2])
    assert suggested[:2] == ["recipes.data.columns.prompt=body", "recipes.data.columns.completion=COLUMN;"]


@pytest.mark.parametrize(
    "record",
    [
        BEDROCK,
        ANTHROPIC,
        GEMINI,
        TREE,
        {"messages": [*CHAT[:-1], CANDIDATES]},
        {"conversation": [{"human": "Q", "assistant": "A"}]},
    ],
)
def test_a_table_may_hold_a_format_as_json_text(report, record):
    cells = {name: value if isinstance(value, str) else json.dumps(value) for name, value in record.items()}
    assert report([cells])["texts"] == report([record])["texts"]


def test_a_rejected_response_stands_against_the_whole_last_answer(report, family_model):
    record = {"messages": SWIFT["messages"][:5], "rejected_response": "No."}
    chosen, rejected = report([record], technique="dpo", model=family_model("qwen2_5"))["trained"]
    assert all(text in chosen for text in ("Wait.", "Paris", "Rome")) and rejected == "No.<|im_end|>"
    assert report([{"messages": CHAT, "rejected_response": ["B"]}])["trained"] == ["A0<|im_end|>A<|im_end|>"]


def test_a_reference_is_compared_without_its_reasoning(prompts):
    assert prompts([{"messages": [user("Q"), assistant("<think>R</think>\nA")]}], "evaluate")[0][0].ground_truth == "A"


def test_columns_that_are_for_the_rewards_keep_their_prompt(prompts):
    record = {"prompt": "Q", "answer": "No", "label": False, "sample_weight": 0.5, "context": {"db": 1}}
    ((prompt, _),) = prompts([record], "rlvr")
    assert (prompt.turns, prompt.ground_truth, prompt.columns["context"]) == ([user("Q")], "No", {"db": 1})


def test_system_blocks_do_not_run_together(report):
    (text,) = report([{"system": [{"text": "Be kind."}, {"text": "Be brief."}], "messages": CHAT}])["texts"]
    assert "Be kind.\n\nBe brief." in text
