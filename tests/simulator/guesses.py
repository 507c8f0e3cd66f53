"""What a worker's death leaves open, and the search for an answer that explains a run.

In sync mode the step that a worker has ended as it dies may count or not, but for all alike. The
oracle guesses which. If a check then fails, the same events run again with another guess.
"""


class Guesses:
    def __init__(self):
        self.judged = 0  # how many events have passed their checks
        self._answers = []
        self._asked = 0

    def ask(self):
        if self._asked == len(self._answers):
            self._answers.append(True)
        self._asked += 1
        return self._answers[self._asked - 1]

    def try_others(self):
        """Returns False once all have been tried."""
        while self._answers and not self._answers[-1]:
            self._answers.pop()
        if self._answers:
            self._answers[-1] = False
        self.judged = self._asked = 0
        return bool(self._answers)


def with_some_guesses(run):
    """Returns `run(guesses)`. If all guesses fail, raises the error of those that got furthest."""
    guesses, furthest = Guesses(), (-1, None)
    while True:
        try:
            return run(guesses)
        except Exception as error:
            if guesses.judged > furthest[0]:
                furthest = guesses.judged, error
        if not guesses.try_others():
            raise furthest[1]
