"""Small labelled tables, which a tiny model can learn."""

import random

from support import ANIMALS, PLACES, VERBS, write, write_rows

KINDS = dict(zip(ANIMALS, ["pet", "pet", "bird", "wild", "wild", "wild", "bird", "wild"], strict=True))


def scenes(count, seed):
    draw = random.Random(seed)
    for _ in range(count):
        animal, place = draw.choice(ANIMALS), draw.choice(PLACES)
        again = "".join(f" and {draw.choice(VERBS)} it" for _ in range(draw.randint(0, 3)))
        yield draw, animal, place, f"The {animal} {draw.choice(VERBS)} the {place}{again}."


def classify(count=300, seed=0):
    return [{"text": text, "label": KINDS[animal]} for _, animal, _, text in scenes(count, seed)]


def several_labels(count=300, seed=0):
    return [
        {"text": text, "labels": [KINDS[animal]] * (KINDS[animal] != "pet") + ["wet"] * (place == "river")}
        for _, animal, place, text in scenes(count, seed)
    ]


def regression(count=300, seed=0):
    return [{"text": text, "score": 900.5 + 250 * ANIMALS.index(a)} for _, a, _, text in scenes(count, seed)]


def choice(count=300, seed=0):
    rows = []
    for draw, _, place, text in scenes(count, seed):
        choices = draw.sample(ANIMALS, draw.randint(1, 3))
        choices.insert(answer := draw.randint(0, len(choices)), place)
        rows.append({"context": text, "choices": choices, "label": answer})
    return rows


def tag(count=300, seed=0):
    rows = []
    for _, animal, place, text in scenes(count, seed):
        marks = ((animal, "ANIMAL"), (f"the {place}", "PLACE"))
        rows.append({"text": text, "spans": [[at := text.index(w), at + len(w), name] for w, name in marks]})
    return rows


def instruct(count=300, seed=0):
    draw = random.Random(seed)
    scenes = ((draw.choice(ANIMALS), draw.choice(VERBS), draw.choice(PLACES)) for _ in range(count))
    return [{"prompt": f"{a} {verb} {place}:", "completion": f" a {KINDS[a]}"} for a, verb, place in scenes]


def chat(count=300, seed=0):
    roles = ("user", "assistant")
    return [
        {
            "messages": [
                {"role": role, "content": text.strip()}
                for role, text in zip(roles, row.values(), strict=True)
            ]
        }
        for row in instruct(count, seed)
    ]


def preferences(count=300, seed=0):
    """The chosen answer is the animal's kind, and the rejected one a place. Either may be the longer."""
    draw = random.Random(seed)
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": f" {draw.choice(PLACES)}"}
        for row in instruct(count, seed + 1)
    ]


def word_lists():
    """For debiasing the stories."""
    lists = {"pets": "cat\ndog\n", "birds": "heron\nwren\n", "places": "\n".join(PLACES)}
    *attributes, stereotypes = (str(write(f"{name}.txt", words)) for name, words in lists.items())
    return {"objective.attributes": attributes, "objective.stereotypes": stereotypes, "data.valid": 0.2}


def questions(count=300, seed=0):
    """One in five has no answer, since it asks for an animal that its context lacks."""
    rows = []
    for index, (_, animal, place, text) in enumerate(scenes(count, seed)):
        answers = {"text": [place], "answer_start": [text.index(place)]}
        if index % 5 == 4:
            animal, answers = "Who", {"text": [], "answer_start": []}
        rows.append({"question": f"{animal}?", "context": text, "answers": answers})
    return rows


def triplets(count=300, seed=0):
    rows = []
    for draw, animal, place, text in scenes(count, seed):
        others = draw.sample([each for each in ANIMALS if each != animal], draw.randint(0, 2))
        negatives = [f"The {other} near the {place}." for other in others]
        rows.append({"anchor": text, "positive": f"The {animal} near the {place}.", "negatives": negatives})
    return rows


def scored_pairs(count=300, seed=0):
    rows = []
    for draw, animal, place, text in scenes(count, seed):
        other, there = draw.choice([animal, draw.choice(ANIMALS)]), draw.choice([place, draw.choice(PLACES)])
        score = 3 * (other == animal) + 2 * (there == place)
        rows.append({"sentence1": text, "sentence2": f"The {other} near the {there}.", "score": score})
    return rows


def translations(count=300, seed=0):
    rows = scenes(count, seed)
    return [{"source": text, "target": f"The {place} near the {animal}."} for _, animal, place, text in rows]


def file_of(table, count=300, seed=0):
    return write_rows(f"{table}-{count}-{seed}.jsonl", globals()[table](count, seed))
