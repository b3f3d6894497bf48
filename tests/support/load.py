"""Clients that keep asking questions whose answers are known."""

import random
import threading
from collections import Counter

from tests.support.requests import content, noise, picture, streamed_text, user


class Load:
    """While entered, `clients` threads ask; `outcomes` counts right, wrong and lost answers."""

    def __init__(self, server, clients=3, max_tokens=40, detail="auto"):
        self.server = server
        self.clients = clients
        self.fields = {"temperature": 1, "seed": 1, "max_tokens": max_tokens}
        self.questions = [user(picture(noise(90, 60, seed), detail), "What is it?") for seed in range(3)]
        self.questions.append(user("Tell me a story."))
        self.answers = [content(server.chat(question, **self.fields)) for question in self.questions]
        self.outcomes = Counter()
        self.lock = threading.Lock()

    def __enter__(self):
        self.done = threading.Event()
        self.threads = [
            threading.Thread(target=self._ask, args=[random.Random()]) for _ in range(self.clients)
        ]
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.done.set()
        for thread in self.threads:
            thread.join()

    def _ask(self, rng):
        while not self.done.wait(0.05):
            index = rng.randrange(len(self.questions))
            salt = rng.choice(["", str(rng.random())])  # half are new to every cache
            try:
                events = self.server.events(self.questions[index], cache_salt=salt, **self.fields)
                if rng.random() < 0.1:
                    next(events), events.close()
                    continue
                outcome = "right" if streamed_text(events) == self.answers[index] else "wrong"
            except Exception as error:
                outcome = f"lost: {error!r:.300}"
            with self.lock:
                self.outcomes[outcome] += 1
