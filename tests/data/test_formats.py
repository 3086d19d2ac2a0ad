"""Each form gives the same example as the same conversation in OpenAI's."""

import json
import shlex

import pytest

from tests.data.support import TOOLS, WEATHER, assistant, call, result, system, user

ONE = [user("Q"), assistant("A")]
TWO = [system("S"), user("Q0"), assistant("A0"), user("Q"), assistant("A")]
CALLING = {
    "messages": [user("Q"), assistant("", tool_calls=[call("Paris")]), result("sunny"), assistant("A")],
    "tools": TOOLS,
}
AS_TEXT = {"name": "weather", "arguments": '{"city":"Paris"}'}


def said(speaker, value):
    return {"from": speaker, "value": value}


def calling(*middle, **beside):
    return {"messages": [user("Q"), *middle, assistant("A")], **beside}


@pytest.mark.parametrize(
    ("form", "record", "same_as"),
    [
        ("prompt_completion", {"prompt": "Q", "completion": "A"}, ONE),
        ("prompt_completion", {"prompt": [user("Q")], "completion": [assistant("A")]}, ONE),
        ("prompt_completion", {"input": "Q", "output": "A", "id": 7}, ONE),
        ("question_answer", {" Question": "Q", "ANSWER ": "A"}, ONE),
        ("text_label", {"text": "Q", "label": 3, "label_text": "A"}, ONE),
        ("alpaca", {"instruction": "Q", "input": "", "output": "A"}, ONE),
        ("alpaca", {"instruction": "Q", "input": None, "output": "A", "text": "all"}, ONE),
        ("alpaca", {"instruction": "Q", "context": "C", "response": "A"}, [user("Q\n\nC"), assistant("A")]),
        ("alpaca", {"instruction": "Q", "output": "A", "system": "S", "history": [["Q0", "A0"]]}, TWO),
        ("sharegpt", {"conversations": [said("Human ", "Q"), said("GPT", "A")]}, ONE),
        ("sharegpt", {"system": "S", "conversations": [said(*t.values()) for t in TWO[1:]]}, TWO),
        ("messages", {"messages": [{"Role": "developer", "Content": "S"}, *TWO[1:]]}, TWO),
        ("messages", {"messages": [user([{"type": "text", "text": "Q"}]), assistant("A", weight=1)]}, ONE),
        ("messages", {"messages": json.dumps(ONE)}, ONE),
        ("preference", {"prompt": "Q", "chosen": "A", "rejected": "B"}, ONE),
    ],
)
def test_forms_are_detected(report, form, record, same_as):
    found, expected = report([record]), report([{"messages": same_as}])
    assert (found["format"], found["texts"], found["trained"]) == (form, expected["texts"], expected["trained"])


@pytest.mark.parametrize(
    "record",
    [
        calling(assistant(None, tool_calls=[{"id": "x", "function": AS_TEXT}]), result("sunny", "x"), tools=TOOLS),
        calling(
            {"role": "assistant", "function_call": AS_TEXT},
            {"role": "function", "content": "sunny"},
            functions=[WEATHER],
        ),
        calling(
            assistant("", tool_calls=[AS_TEXT | {"arguments": json.dumps(AS_TEXT["arguments"])}]),
            result("sunny"),
            tools=json.dumps(TOOLS),
        ),
        {
            "conversations": [
                said("human", "Q"),
                said("function_call", json.dumps({"name": "weather", "arguments": {"city": "Paris"}})),
                said("observation", "sunny"),
                said("gpt", "A"),
            ],
            "tools": json.dumps([WEATHER]),
        },
    ],
)
def test_spellings_of_tool_use(report, family_model, record):
    found, expected = (report([given], model=family_model("qwen2_5")) for given in (record, CALLING))
    assert found["texts"] == expected["texts"]
    call_text = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    assert found["trained"] == [f"{call_text}<|im_end|>A<|im_end|>"]


def test_only_what_is_meant_to_be_learnt_is_trained(report):
    weighted = {"messages": [user("Q0"), assistant("A0", weight=0), *ONE, user("Bye")]}
    found = report([weighted, {"prompt": TWO[1:4], "completion": "A"}, {"messages": TWO[1:]}])
    assert found["trained"] == ["A<|im_end|>", "A<|im_end|>", "A0<|im_end|>A<|im_end|>"]
    assert len(set(found["texts"])) == 1 and found["format"] == "messages+prompt_completion"


def test_system_prompt_goes_to_conversations_without_one(report):
    first, second = report([{"messages": ONE}, {"messages": TWO}], system_prompt="Mine")["texts"]
    assert first.startswith("<|im_start|>system\nMine<|im_end|>") and "Mine" not in second


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": assistant("B")},
        {"chosen": ONE, "rejected": [user("Q"), assistant("B")]},
        {"prompt": "Q", "chosen": ONE, "rejected": [user("Q"), assistant("B")], "messages": ONE},
        {"instruction": "Q", "input": "", "output": "other", "chosen": "A", "rejected": "B"},
        {"question": "Q", "system": "", "chosen": "A", "rejected": "B"},
        {"conversations": [said("human", "Q")], "chosen": said("gpt", "A"), "rejected": said("gpt", "B")},
        {
            "input": {"messages": [user("Q")]},
            "preferred_output": [assistant("A")],
            "non_preferred_output": [assistant("B")],
        },
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
        {"chosen": "Q A", "rejected": "Q B"},
    ],
)
def test_preference_forms(report, record):
    pair = report([record], technique="dpo")
    assert pair["texts"] == [f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{side}<|im_end|>" for side in "AB"]
    assert pair["trained"] == ["A<|im_end|>", "B<|im_end|>"]
    assert pair["examples"] == 1 and pair["trained_tokens"] == 4
    assert pair["samples"][0]["trained_text"] == "A<|im_end|>"
    under_sft = report([record])
    assert under_sft["texts"] == pair["texts"][:1] and "chosen side" in under_sft["said"]


def test_a_pair_trains_only_where_its_sides_part(report):
    differing = {"chosen": TWO, "rejected": [*TWO[:-1], assistant("B")]}
    found = report([differing, {"chosen": TWO, "rejected": TWO}], technique="dpo")
    assert found["trained"] == ["A<|im_end|>", "B<|im_end|>"]
    assert found["dropped"] == 1 and "chosen and rejected are the same" in found["said"]


def test_a_technique_refuses_data_of_another_kind(refusal):
    assert "recipes.data.columns.chosen" in refusal([{"messages": ONE}], technique="dpo")
    assert "technique=pretrain needs raw text" in refusal([{"messages": ONE}], technique="pretrain")


@pytest.mark.parametrize("names", [("Ticket text", "Reply"), ("text", "verdict")])
def test_an_unclear_form_names_the_override_that_mends_it(report, refusal, names):
    data = [{"id": 1, names[0]: "Q", names[1]: "A."}]
    message = refusal(data)
    assert f"The columns are: id, {names[0]}, {names[1]}." in message
    typed = shlex.split(message.partition("such as ")[2].partition(";")[0])
    assert report(data, more=dict(override.split("=") for override in typed))["trained"] == ["A.<|im_end|>"]


def test_columns_win_over_detection_and_a_misspelt_one_is_refused(report, refusal):
    data = [{"prompt": "Q", "completion": "A", "better": "B"}]
    found = report(data, columns={"completion": "better"})
    assert found["trained"] == ["B<|im_end|>"] and "Columns not used: completion" in found["said"]
    assert "no column beter. Did you mean better?" in refusal(data, columns={"completion": "beter"})
    assert "cannot tell what to train on" in refusal([{"problem": "Q", "solution": "long", "answer": "short"}])


@pytest.mark.parametrize(
    ("broken", "expected"),
    [
        ({"mesages": ONE}, "field messages: missing, though earlier records have it. There is mesages."),
        ({"text": "Q"}, "field messages: missing"),
        ({"messages": 5}, "field messages: should be a list of turns"),
        ({"messages": [user("Q"), "A"]}, "field messages[1]: should be an object"),
        (
            {"messages": [user("Q"), {"role": "asistant", "content": "A"}]},
            "messages[1].role: 'asistant' is not a valid role",
        ),
        ({"messages": [user("Q"), {"content": "A"}]}, "field messages[1].role: missing"),
        ({"messages": [{"role": "user", "contents": "Q"}]}, "field messages[0].content: missing. Rename contents"),
        ({"messages": [user("Q"), assistant({"a": 1})]}, "field messages[1].content: should be text"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}])]}, "content[0].image_url: should be a picture's"),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, "field messages[1].weight: should be 0 or 1"),
        ({"messages": [user("\ud83d"), assistant("A")]}, "field messages[0].content: '\\ud83d' is half of a character"),
        (
            calling(assistant("", tool_calls=[AS_TEXT | {"arguments": "{city"}])),
            "tool_calls[0].arguments: not valid JSON",
        ),
        (calling(assistant("", tool_calls=[call("\ud83d")]), result("")), "half of a character"),
        ({"messages": ONE, "tools": [{"type": "function"}]}, "field tools[0]: should be an object with the function's"),
        ({"messages": ONE * 50_001}, "100,002 turns are over the limit of 100,000"),
        ({"chosen": ONE, "rejected": [user("Other"), assistant("B")]}, "field rejected: should have the same prompt"),
    ],
)
def test_a_broken_record_is_named_by_file_line_and_field(refusal, broken, expected):
    message = refusal([{"messages": ONE}, broken])
    assert "records0.jsonl, line 2: " in message and expected in message


def test_broken_records_are_reported_together_up_to_ten(refusal):
    lines = refusal([{"messages": ONE}, *[{"messages": 5}] * 30]).splitlines()
    assert len(lines) == 11 and "line 11:" in lines[9] and "stopped after 10" in lines[10]
