"""Generated extraction tasks, from three flat fields to a nested order with a schema."""

import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

# Random draws stop after this many repeats in a row: by then a level has next to nothing new to give.
_MAX_REPEATS = 1000

_NAMES = (
    *("Alice", "Ben", "Carla", "David", "Emma", "Frank", "Grace", "Henry", "Iris", "Jack"),
    *("Kate", "Leo", "Maria", "Noah", "Omar", "Paul", "Rosa", "Sam", "Tom", "Victor"),
)
_CITIES = (
    *("Athens", "Berlin", "Boston", "Cairo", "Chicago", "Delhi", "Dublin", "Lima", "London", "Madrid"),
    *("Moscow", "Oslo", "Paris", "Prague", "Rome", "Seoul", "Sydney", "Tokyo", "Toronto", "Vienna"),
)
_JOBS = (
    *("baker", "chef", "dentist", "doctor", "driver", "farmer", "judge", "lawyer", "nurse", "painter"),
    *("pilot", "poet", "sailor", "singer", "tailor", "teacher", "clerk", "waiter", "welder", "writer"),
)
_GOODS = ("lamp", "chair", "desk", "mug", "kettle", "pillow", "towel", "clock", "basket", "blanket")
_STREETS = ("Mill Road", "High Street", "Park Lane", "Station Road", "Church Street", "River Walk")
_STATUSES = ("pending", "shipped", "delivered")


@dataclass(frozen=True)
class Task:
    """`text` holds the facts, and `request` says how to give them."""

    text: str
    request: str
    answer: dict[str, Any]
    schema: dict[str, Any] | None = None


@dataclass(frozen=True)
class _Topic:
    """Sentences about the same three fields, and the values that each field can take."""

    templates: tuple[str, ...]
    values: dict[str, Sequence[str | int]]

    @property
    def size(self) -> int:
        return len(self.templates) * math.prod(len(choices) for choices in self.values.values())

    def example(self, number: int) -> tuple[str, dict[str, str | int]]:
        """Return the sentence and answer with this number, from 0 to size - 1."""
        answer = {}
        for key, choices in self.values.items():
            number, choice = divmod(number, len(choices))
            answer[key] = choices[choice]
        return self.templates[number].format(**answer), answer


_TOPICS = (
    _Topic(
        (
            "{name} is {age} years old and lives in {city}.",
            "{name}, aged {age}, has moved to {city}.",
            "At {age}, {name} still lives in {city}.",
        ),
        {"name": _NAMES, "age": range(20, 70), "city": _CITIES},
    ),
    _Topic(
        (
            "{name} works as a {job} in {city}.",
            "{name} is a {job} from {city}.",
            "In {city} we met {name}, a {job}.",
        ),
        {"name": _NAMES, "job": _JOBS, "city": _CITIES},
    ),
    _Topic(
        (
            "{name} visited {city} in {year}.",
            "In {year}, {name} moved to {city}.",
            "{name} was born in {city} in {year}.",
        ),
        {"name": _NAMES, "city": _CITIES, "year": range(1975, 2020)},
    ),
)


def tasks(level: int, rng: random.Random) -> Iterator[Task]:
    """Yield the tasks of one of `LEVELS` in random order, none twice."""
    return _flat_tasks(rng) if level == 1 else _distinct(_NESTED_LEVELS[level], rng)


def _flat_tasks(rng: random.Random) -> Iterator[Task]:
    numbered = [(topic, number) for topic in _TOPICS for number in range(topic.size)]
    rng.shuffle(numbered)
    for topic, number in numbered:
        sentence, answer = topic.example(number)
        keys = "{}, {} and {}".format(*answer)
        yield Task(
            sentence, f"Extract the {keys}. Reply with one JSON object that has exactly those keys.", answer
        )


def _distinct(draw: Callable[[random.Random], Task], rng: random.Random) -> Iterator[Task]:
    seen: set[str] = set()
    repeats = 0
    while repeats < _MAX_REPEATS:
        task = draw(rng)
        repeats = repeats + 1 if task.text in seen else 0
        if not repeats:
            seen.add(task.text)
            yield task


def _person(rng: random.Random) -> Task:
    name, age, job, city = rng.choice(_NAMES), rng.randrange(20, 70), rng.choice(_JOBS), rng.choice(_CITIES)
    text = rng.choice(
        (
            f"{name} is {age} years old and works as a {job} in {city}.",
            f"{name}, aged {age}, is a {job} in {city}.",
            f"In {city} we met {name}, a {job} aged {age}.",
        )
    )
    shape = '{"name": "...", "age": 0, "work": {"job": "...", "city": "..."}}'
    answer = {"name": name, "age": age, "work": {"job": job, "city": city}}
    return Task(text, f"Extract the facts. Reply with one JSON object of this shape: {shape}", answer)


def _team(rng: random.Random) -> Task:
    city, year = rng.choice(_CITIES), rng.randrange(1975, 2020)
    members = [{"name": name, "job": rng.choice(_JOBS)} for name in rng.sample(_NAMES, rng.randint(2, 3))]
    people = _listed([f"{member['name']} the {member['job']}" for member in members])
    text = rng.choice(
        (
            f"{people} founded a club in {city} in {year}.",
            f"In {year}, a club in {city} was founded by {people}.",
        )
    )
    schema = _object(
        club=_object(city=_of("string"), year=_of("integer")),
        founders=_array(_object(name=_of("string"), job=_of("string"))),
    )
    return _with_schema(text, {"club": {"city": city, "year": year}, "founders": members}, schema)


def _order(rng: random.Random) -> Task:
    number, status, paid = rng.randrange(1000, 10_000), rng.choice(_STATUSES), rng.random() < 0.5
    name, city = rng.choice(_NAMES), rng.choice(_CITIES)
    street = f"{rng.randint(1, 99)} {rng.choice(_STREETS)}"
    coupon = rng.choice((None, f"SAVE{rng.randint(5, 50)}"))
    items = [
        {"product": product, "quantity": rng.randint(2, 9), "unit_price": rng.randint(3, 80)}
        for product in rng.sample(_GOODS, rng.randint(1, 4))
    ]
    bought = _listed(
        [f"{item['quantity']} {item['product']}s at ${item['unit_price']} each" for item in items]
    )
    text = (
        f"Order {number} from {name} of {street}, {city}, for {bought}, "
        f"is {status} and {'paid' if paid else 'not yet paid'}, "
        f"with {f'coupon {coupon}' if coupon else 'no coupon'}."
    )
    answer = {
        "id": number,
        "status": status,
        "customer": {"name": name, "address": {"street": street, "city": city}},
        "items": items,
        "payment": {"paid": paid, "coupon": coupon},
    }
    address = _object(street={**_of("string"), "description": "with the house number"}, city=_of("string"))
    schema = _object(
        id=_of("integer"),
        status={"enum": list(_STATUSES)},
        customer=_object(name=_of("string"), address=address),
        items=_array(
            _object(product={"enum": list(_GOODS)}, quantity=_of("integer"), unit_price=_of("number"))
        ),
        payment=_object(paid=_of("boolean"), coupon={"type": ["string", "null"]}),
    )
    return _with_schema(text, answer, schema)


def _with_schema(text: str, answer: dict[str, Any], schema: dict[str, Any]) -> Task:
    request = (
        "Extract the facts, with lists in the sentence's order. "
        f"Reply with one JSON object that follows this JSON Schema: {json.dumps(schema)}"
    )
    return Task(text, request, answer, schema)


def _listed(phrases: list[str]) -> str:
    return f"{', '.join(phrases[:-1])} and {phrases[-1]}" if len(phrases) > 1 else phrases[0]


def _object(**fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _array(item: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": item}


def _of(kind: str) -> dict[str, Any]:
    return {"type": kind}


_NESTED_LEVELS = {2: _person, 3: _team, 4: _order}
LEVELS = (1, *_NESTED_LEVELS)
