"""The requests of one loop: those that wait to begin, and those under way, in the order of their turns."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from fdecode.core.public import DecodeError, State
from fdecode.loops.batches import Batch, Request, merge
from fdecode.loops.scheduler import has_room, schedule


class Queue:
    def __init__(self, max_rows: int, max_tokens: int) -> None:
        self.max_rows, self.max_tokens = max_rows, max_tokens
        # A `forward` has a line of its own, or a user's loop would wait for a whole run before each of its tokens.
        self.runs: OrderedDict[Request, Batch] = OrderedDict()
        self.forwards: OrderedDict[Request, Batch] = OrderedDict()
        self.running: list[Batch] = []

    def line_of(self, request: Request) -> OrderedDict[Request, Batch]:
        return self.forwards if request.step is None else self.runs

    def add(self, batch: Batch) -> None:
        (request,) = batch.requests
        self.line_of(request)[request] = batch

    def admit(self) -> None:
        """Let as many begin as there is room for."""
        for line in filter(None, (self.forwards, self.runs)):
            own = [batch for batch in self.running if self.line_of(batch.requests[0]) is line]
            rows = sum(batch.rows for batch in own)
            steps = min((request.steps for batch in own for request in batch.requests), default=0)
            while line and has_room(rows, steps, self.max_rows):
                self.running.append(batch := line.popitem(last=False)[1])
                rows, steps = rows + batch.rows, 0

    def could_admit(self, rows: int) -> bool:
        """Whether a request is waiting that has room beside so many rows."""
        return bool(self.forwards or (self.runs and rows < self.max_rows))

    def take(self) -> list[Batch]:
        """Remove and return the batches of the next model call."""
        batches = merge(self.running, self.max_rows, self.max_tokens)
        picked = set(schedule([batch.need for batch in batches], self.max_rows, self.max_tokens))
        self.running = [batch for place, batch in enumerate(batches) if place not in picked]
        return [batch for place, batch in enumerate(batches) if place in picked]

    def put_back(self, batch: Batch, without: Sequence[bool] = ()) -> None:
        """Give a batch its next turn, after all the others. `without` marks its requests that have ended."""
        if not any(without):
            self.running.append(batch)
        elif not all(without):
            self.running.append(batch.only([place for place, ended in enumerate(without) if not ended]))

    def drop(self, request: Request) -> None:
        if self.line_of(request).pop(request, None) is None:
            batches, self.running = self.running, []
            for batch in batches:
                self.put_back(batch, without=[each is request for each in batch.requests])

    def map(self, change: Callable[[Batch], Batch]) -> None:
        self.running = list(map(change, self.running))
        for line in (self.runs, self.forwards):
            line.update({request: change(batch) for request, batch in line.items()})

    def clear(self) -> None:
        self.runs, self.forwards, self.running = OrderedDict(), OrderedDict(), []

    def fits(self, state: State) -> bool:
        return state.batch_size <= min(self.max_rows, self.max_tokens)

    def check_size(self, state: object) -> None:
        if isinstance(state, State) and not self.fits(state):
            most = min(self.max_rows, self.max_tokens)
            raise DecodeError(
                f"A state has {state.batch_size} rows, but one call of this engine takes {most}. Raise `max_rows` and "
                "`max_tokens`, or split the state with `fd.select_rows`."
            )
