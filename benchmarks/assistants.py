"""Tasks like the built-in one, on which settings are chosen without seeing its held-out tasks."""

from dataclasses import replace

from callgrove import Task
from callgrove.envs import assistant
from callgrove.envs.assistant import CITIES, GROCERIES, PEOPLE, ROOMS, WORDS, Skill, make_tasks

TASKS = 210
_PHRASINGS = {
    "get_weather": [
        "Is it going to be cold in {city} during the next {days} days?",
        "Tell me the {days} day outlook for {city}.",
        "Weather in {city}, {days} days.",
    ],
    "send_message": [
        'Say "{text}" to {to}.',
        'Drop {to} a line that says "{text}".',
        'Could you pass "{text}" on to {to}?',
    ],
    "add_to_cart": [
        "Pick up {quantity} {item}.",
        "Please purchase {item}: {quantity} will do.",
        "I would like {quantity} {item} delivered.",
    ],
    "set_temperature": [
        "The {room} should be {degrees} degrees.",
        "Bring the {room} to {degrees} degrees.",
        "Could you put {degrees} degrees in the {room}?",
    ],
    "translate": [
        'What does "{word}" become in {language}?',
        'Say "{word}" in {language}.',
        'Tell me the {language} version of "{word}".',
    ],
    "get_ticket": [
        "I have to get from {origin} to {destination} by air.",
        "Arrange a flight to {destination}, starting in {origin}.",
        "Buy a plane ticket from {origin} to {destination}.",
    ],
    "": [
        "What is the history of {city}?",
        "Why does {person} like {item}?",
        "Paint the {room} blue for {person}.",
        "Sing {person} a song about a {word}.",
        "Which river runs through {city}?",
        "Explain to {person} how {item} are grown.",
    ],
}
_PLACES = ["Naples", "Austin", "Manila", "Zurich", "Bristol", "Osaka", "Quito", "Calgary"]
_NAMES = ["Olga", "Felix", "Irene", "Hugo", "Tina", "Walter", "Zoe", "Oscar"]
_VALUES = {
    **dict.fromkeys(["city", "origin", "destination"], _PLACES),
    **dict.fromkeys(["to", "person"], _NAMES),
    "text": ["be right back", "nice work", "buy some milk", "stay warm", "train is late"],
    "item": ["melons", "forks", "radishes", "sponges", "mangoes", "bagels"],
    "room": ["pantry", "porch", "den", "loft", "sauna"],
    "word": ["forest", "candle", "summer", "teacher", "stone", "village"],
    "language": ["Finnish", "Hebrew", "Thai", "Romanian", "Portuguese"],
}
_OTHER_SKILLS = [
    Skill(
        "reserve_table",
        "Reserves a table at a restaurant.",
        {"city": CITIES, "guests": range(2, 20)},
        [
            "Reserve a table for {guests} in {city}.",
            "We are {guests} and want to eat out in {city}.",
            "Find a restaurant in {city} that seats {guests}.",
            "Dinner in {city} for {guests} people, please.",
            "I need a table in {city}, party of {guests}.",
            "Can {guests} of us get a table in {city}?",
        ],
    ),
    Skill(
        "transfer_money",
        "Transfers money from the user's account.",
        {"recipient": PEOPLE, "amount": range(5, 95)},
        [
            "Pay {recipient} {amount} dollars.",
            "Wire {amount} dollars to {recipient}.",
            "I owe {recipient} {amount} dollars, so settle it.",
            "Move {amount} dollars over to {recipient}.",
            "{recipient} should get {amount} dollars from me.",
            "Can you transfer {amount} dollars to {recipient}?",
        ],
    ),
    Skill(
        "dim_lights",
        "Changes the brightness of the lights.",
        {"room": ROOMS, "percent": range(10, 90)},
        [
            "Dim the {room} lights to {percent} percent.",
            "I want {percent} percent brightness in the {room}.",
            "Turn the lamps in the {room} to {percent} percent.",
            "Lights at {percent} in the {room}, please.",
            "Make the {room} {percent} percent bright.",
            "Can you set the {room} lighting to {percent} percent?",
        ],
    ),
    Skill(
        "search_recipes",
        "Searches the recipe collection.",
        {"ingredient": GROCERIES, "max_minutes": range(10, 60)},
        [
            "What can I cook with {ingredient} in {max_minutes} minutes?",
            "Find a {max_minutes} minute recipe with {ingredient}.",
            "I have {ingredient} and {max_minutes} minutes to make a meal.",
            "Suggest a dish of {ingredient}, ready in {max_minutes} minutes.",
            "In under {max_minutes} minutes, what do I make from {ingredient}?",
            "Show recipes that use {ingredient} and take {max_minutes} minutes.",
        ],
    ),
    Skill(
        "share_album",
        "Shares a photo album with a contact.",
        {"title": WORDS, "contact": PEOPLE},
        [
            'Share my "{title}" album with {contact}.',
            'Let {contact} see the album "{title}".',
            'Give {contact} access to my "{title}" photos.',
            'The "{title}" pictures should go to {contact}.',
            'Invite {contact} to the "{title}" album.',
            'Can you open the album "{title}" up to {contact}?',
        ],
    ),
    Skill(
        "assign_ticket",
        "Assigns a support ticket to an agent.",
        {"ticket_id": range(100, 400), "agent": PEOPLE},
        [
            "Assign ticket {ticket_id} to {agent}.",
            "{agent} should take ticket {ticket_id}.",
            "Hand case {ticket_id} over to {agent}.",
            "Put {agent} on issue {ticket_id}.",
            "Make {agent} the owner of case {ticket_id}.",
            "Can {agent} handle ticket {ticket_id}?",
        ],
    ),
]


def validation() -> list[Task]:
    """The built-in tools, with phrasings and words that neither split has."""
    trained = (skill.share(held_out=False) for skill in (*assistant.SKILLS, assistant.OUT_OF_SCOPE))
    *skills, others = (
        replace(
            skill,
            values={key: _VALUES.get(key, pool) for key, pool in skill.values.items()},
            phrasings=_PHRASINGS[skill.name],
        )
        for skill in trained
    )
    return make_tasks("validation", assistant.HELD_OUT_TASKS, skills, others)


def other_tools(*, held_out: bool) -> list[Task]:
    """Six other tools, with one call for each request."""
    name, count = ("held-out", TASKS) if held_out else ("train", 1200)
    return make_tasks(name, count, [skill.share(held_out) for skill in _OTHER_SKILLS], None)
