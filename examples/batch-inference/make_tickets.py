"""Prints made-up support tickets, one on each line: `python make_tickets.py COUNT`."""

import random
import sys

OPENINGS = ["", "Hello. ", "Good morning. ", "This is urgent. ", "Sorry to write again. "]
PROBLEMS = [
    "I was charged twice for the {item}.",
    "When will the refund for the {item} reach my card?",
    "The invoice for the {item} is {number} dollars too high.",
    "The parcel with my {item} has not arrived after {number} days.",
    "The courier delivered my {item} to the wrong door.",
    "The package with the {item} was damaged in shipping.",
    "I forgot my password and cannot sign in.",
    "My account is locked after {number} login attempts.",
    "How do I change the email address in my account settings?",
]
CLOSINGS = ["", " Thank you.", " Please help.", " Can you look into it?", " I hope to hear from you soon."]
ITEMS = ["lamp", "kettle", "desk", "jacket", "camera", "bicycle", "blender", "tent", "guitar", "mirror"]

chance = random.Random(0)
for _ in range(int(sys.argv[1])):
    ticket = "".join(map(chance.choice, (OPENINGS, PROBLEMS, CLOSINGS)))
    print(ticket.format(item=chance.choice(ITEMS), number=chance.randint(3, 40)))
