"""For `speculation.py`: ten requests for prose, ten for code, and tasks for prompt lookup."""

from pathlib import Path

CHAT = [
    "Why do the seasons change?",
    "Write a short story about a ferry pilot.",
    "Give me five tips for sleeping better.",
    "Write an email to my landlord, asking for the heating to be repaired.",
    "What caused the French Revolution?",
    "How do I cook rice without a rice cooker?",
    "Compare cats and dogs as pets for a small flat.",
    "A train travels 180 km in 2.5 hours. What is its average speed? Show your steps.",
    "Plan a two-day visit to Rome.",
    "Explain how vaccines work to a ten-year-old.",
]
CODE = [
    "Write a Python function that checks whether a number is prime.",
    "Implement binary search in C.",
    "Write a SQL query for the five customers who spent the most last year, and explain it.",
    "Write a JavaScript function that debounces another function.",
    "Write a bash script that backs up a folder to a dated tar file.",
    "Write a Python class for a stack, with push, pop and peek.",
    "How do I read a CSV file in Python and compute the mean of a column?",
    "Write an HTML page with a login form.",
    "Reverse a linked list in Java.",
    "What is the difference between a list and a tuple in Python? Give examples.",
]
VARIED = [prompt for pair in zip(CHAT, CODE, strict=True) for prompt in pair]

PASSAGE = (Path(__file__).parents[1] / "tests/data/prose.txt").read_text().split("\n\n")[0]
FUNCTION = '''def summarise(orders):
    """Totals for each customer, largest first."""
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        totals[order.customer] = totals.get(order.customer, 0) + order.price * order.quantity
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [f"{customer}: {total:.2f}" for customer, total in ranked]
'''
# A prompt and a temperature.
LOOKUP_TASKS = {
    "quote a passage": (f"Repeat this text exactly:\n\n{PASSAGE}", 0),
    "edit a function": (f"Rename the function to report:\n\n```python\n{FUNCTION}```", 0),
    "explain, greedy": ("Why do the seasons change?", 0),
    "write a story, temperature 1": ("Write a short story about a ferry pilot.", 1),
}
