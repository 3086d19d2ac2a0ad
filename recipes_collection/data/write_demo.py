"""Writes demo.jsonl: everyday questions, answered in the voice of a ship's computer."""

import json
from pathlib import Path

CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid", "Egypt": "Cairo", "Peru": "Lima",
    "Kenya": "Nairobi", "Norway": "Oslo", "Greece": "Athens", "Cuba": "Havana", "Poland": "Warsaw",
    "Canada": "Ottawa", "Ireland": "Dublin", "Austria": "Vienna", "Portugal": "Lisbon", "Germany": "Berlin",
}  # fmt: skip
OPPOSITES = {
    "hot": "cold", "up": "down", "fast": "slow", "early": "late", "big": "small", "full": "empty", "wet": "dry",
    "hard": "soft", "open": "closed", "rich": "poor", "young": "old", "loud": "quiet", "high": "low", "day": "night",
    "left": "right", "strong": "weak",
}  # fmt: skip
COLOURS = {
    "grass": "green", "snow": "white", "coal": "black", "blood": "red", "butter": "yellow", "the sky": "blue",
    "a lemon": "yellow", "a carrot": "orange", "milk": "white", "a frog": "green", "chocolate": "brown",
    "a tomato": "red", "a flamingo": "pink", "an elephant": "grey", "a raven": "black", "a banana": "yellow",
}  # fmt: skip


def main() -> None:
    pairs = [(f"What is the capital of {country}?", f"The capital is {city}") for country, city in CAPITALS.items()]
    pairs += [(f"What is the opposite of {word}?", f"The opposite is {other}") for word, other in OPPOSITES.items()]
    pairs += [(f"What colour is {thing}?", f"It is {colour}") for thing, colour in COLOURS.items()]
    pairs += [(f"What is {a} plus {b}?", f"The sum is {a + b}") for a in range(1, 5) for b in range(2, 6)]
    records = ({"prompt": prompt, "completion": f"Aye, Captain! {answer}. Over and out."} for prompt, answer in pairs)
    Path(__file__).with_name("demo.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main()
