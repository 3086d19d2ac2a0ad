"""The hint for an unknown key: our name for another trainer's key, or the key that it misspells, or no guess."""

from collections.abc import Collection, Iterable

from launcher.recipe.key_rules import Rule
from launcher.recipe.keys import GROUPS, all_fields
from launcher.recipe.typos import misspelt_keys

_NO_GUESS = "docs/reference/keys.md lists the keys."
_VAGUE_NAMES = ("type", "kind", "class")  # They say nothing about which of our keys is meant.


def _name(key: str) -> str:
    return key.rpartition(".")[2]


def _parent(key: str) -> str:
    return key.rpartition(".")[0]


def _suggest(keys: Iterable[str]) -> str:
    shown = list(dict.fromkeys(keys))[:3]
    return f"Did you mean {' or '.join(shown)}?" if shown else ""


def _describe(rules: list[Rule], same_name: Iterable[str] = ()) -> str:
    """Return the hint for a key of other trainers, or "" if they have no rules for it."""
    if not rules:
        return ""
    if suggestion := _suggest([*(rule.our_key for rule in rules if rule.our_key), *same_name]):
        advice = next((rule.instead for rule in rules if rule.see and rule.instead), None)
        return f"{suggestion} It does not take the same value. Instead, {advice}." if advice else suggestion
    if rules[0].unused:
        return f"It is not needed here: {rules[0].unused}."
    return "docs/guides/from-other-trainers.md says which of other trainers' settings are supported."


def hint_for(key: str, other_spellings: Collection[str] = ()) -> str:
    """Return a sentence for the error about an unknown key. `other_spellings` are keys that are accepted too."""
    from launcher.recipe.peers.table import peer_keys, rules_for_ending

    known = sorted({*dict(all_fields()), *GROUPS})
    name = _name(key).lstrip("-")
    if key.startswith("recipes.") and name in _VAGUE_NAMES:
        return _NO_GUESS
    same_name = [other for other in known if _name(other) == name]
    siblings = [other for other in known if _parent(other) == _parent(key)]
    accepted_siblings = [other for other in other_spellings if _parent(other) == _parent(key)]
    is_about_training = not key.startswith(("cluster.", "hardware."))
    peer_typos = misspelt_keys(name, peer_keys()) if is_about_training else []
    return (
        _suggest(other for other in known if "." in key and other.endswith(f".{key}"))
        or _suggest(other for other in siblings if _name(other) == f"{name}s")
        or _suggest(misspelt_keys(key, siblings) if name not in peer_typos else ())
        or _describe(rules_for_ending(key) if is_about_training else [], same_name)
        or _suggest(misspelt_keys(key, [*known, *accepted_siblings]))
        or _suggest(same_name)
        or _suggest(other for other in siblings if f"_{name}_" in f"_{_name(other)}_")
        or _suggest(misspelt_keys(key, other_spellings) if "." in key else ())
        or _suggest(misspelt_keys(name, known))
        or _describe([rule for typo in peer_typos for rule in rules_for_ending(typo)])
        or _NO_GUESS
    )
