"""Has each file reviewed by whichever reviewer is free, and prints the findings as they arrive."""

import asyncio
import sys
from pathlib import Path

from conduit import AsyncAgent, Question


def answer(question: Question) -> str:
    """Ask the user on a terminal. Otherwise assume the worst."""
    if sys.stdin.isatty():
        while (reply := input(f"{question.text} {question.choices} ")) not in question.choices:
            pass
        return reply
    print(f"{question.text} Assuming yes.", flush=True)
    return "yes"


async def review(planner: AsyncAgent, path: Path) -> None:
    partial_line = ""
    async for text in planner.stream("any:review", "Review this.", attach=[path], on_input=answer):
        *lines, partial_line = (partial_line + text).split("\n")
        for line in lines:
            print(f"{path.name}: {line}", flush=True)


async def main() -> None:
    async with AsyncAgent("planner") as planner, asyncio.TaskGroup() as reviews:
        for argument in sys.argv[1:]:
            reviews.create_task(review(planner, Path(argument)))


asyncio.run(main())
