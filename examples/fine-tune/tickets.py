"""Support tickets, made from phrases. The test set shares no problem with the training set."""

from itertools import product

PROBLEMS = {
    "account": [
        "I forgot my password",
        "the code for two-step verification never comes",
        "I want to change the email address on my profile",
        "my login was locked after three tries",
        "I would like to close my account",
        "somebody else seems to have signed in as me",
        "my username is already taken",
        "the link to reset my password has expired",
        "I cannot sign in since yesterday",
        "please delete my profile and my data",
    ],
    "billing": [
        "I was charged twice",
        "the refund has not reached my card",
        "the price on my receipt is too high",
        "I need a copy of last month's invoice",
        "my payment was declined",
        "the discount was not taken off the total",
        "I would rather pay by bank transfer",
        "there is a fee on my statement that I do not understand",
        "the tax on my bill is wrong",
        "you took the money after I had cancelled",
    ],
    "product": [
        "the screen stays black when I turn it on",
        "the battery is empty after an hour",
        "a button fell off on the first day",
        "it makes a rattling noise",
        "the lid does not close",
        "it gets very hot while it charges",
        "the speaker has stopped working",
        "water leaks from the bottom",
        "the motor will not start",
        "the display flickers and then freezes",
    ],
    "shipping": [
        "my parcel has not arrived",
        "the courier left the box at the wrong door",
        "the tracking number shows no movement",
        "I need it delivered before Friday",
        "the package is held at customs",
        "I was out when the driver came",
        "only one of the two boxes was delivered",
        "I would like to pick it up from the depot",
        "my order is still in transit after two weeks",
        "the delivery went to my old street",
    ],
}
LABELS = list(PROBLEMS)
OPENINGS = ["", "Hello, ", "Sorry to bother you, but ", "This is the second time I write: ", "Good morning, "]
CLOSINGS = [".", ". Can you help?", ". What should I do?", ". Please look into it soon.", ". Thank you."]
HELD_OUT = 2  # Problems of each kind.


def examples(held_out):
    """Pairs of a text and its label's number."""
    return [
        (opening + problem + closing, number)
        for number, problems in enumerate(PROBLEMS.values())
        for problem in (problems[-HELD_OUT:] if held_out else problems[:-HELD_OUT])
        for opening, closing in product(OPENINGS, CLOSINGS)
    ]
