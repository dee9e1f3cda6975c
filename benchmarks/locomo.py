"""Reads LoCoMo (Maharana et al., ACL 2024), whose questions, answers and evidence marks are its authors' work."""

import json
import re
import string
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from turnchain import History

_UNANSWERABLE = 5


@dataclass(frozen=True)
class Question:
    text: str
    answer: str
    evidence: list[int]
    """Positions in the conversation's history."""


@dataclass(frozen=True)
class Conversation:
    name: str
    history: History
    questions: list[Question]


def conversations(folder):
    """One for each JSON file. Each turn starts with its speaker, and a session's first one with the date."""
    paths = sorted(Path(folder).glob("*.json"))
    if not paths:
        raise SystemExit(f"There are no LoCoMo conversations in {folder}.")
    return [_read(path) for path in paths]


def _read(path):
    data = json.loads(path.read_text(encoding="utf-8"))
    messages, positions, session = [], {}, 1
    while turns := data.get(f"session_{session}"):
        for number, turn in enumerate(turns):
            date = "" if number else f"({data[f'session_{session}_date_time']}) "
            positions[turn["dia_id"]] = len(messages)
            role = "user" if turn["speaker"] == data["speaker_a"] else "assistant"
            messages.append((role, f"{date}{turn['speaker']}: {turn['text']}"))
        session += 1
    questions = []
    for entry in data["qa"]:
        marks = re.findall(r"D\d+:\d+", " ".join(entry.get("evidence", ())))
        if entry["category"] != _UNANSWERABLE and marks and set(marks) <= positions.keys():
            questions.append(Question(entry["question"], str(entry["answer"]), [positions[mark] for mark in marks]))
    return Conversation(path.stem, History(messages), questions)


def f1(answer, expected):
    """SQuAD's word overlap."""
    given, wanted = _words(answer), _words(expected)
    return 2 * (given & wanted).total() / max(given.total() + wanted.total(), 1)


def _words(text):
    words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return Counter(word for word in words if word not in ("a", "an", "the"))
