"""Plays groups of episodes on the event loop, and hands out those that have ended. The one loop that drives engines.

With tools or on servers, a group is played by one host, which tells the others when it has ended. Single turns on the
JAX sampler need no clock, so all hosts play them alike and exchange nothing.
"""

import asyncio
import collections
import contextlib
import math
import time
from collections.abc import Collection, Iterator, Sequence

import jax

from jaxrlhf.data.episode import Episode
from jaxrlhf.data.examples import Prompt
from jaxrlhf.engines.engine import Engine, Request, Result
from jaxrlhf.errors import Interrupted
from jaxrlhf.rollout.agent import score_stopped
from jaxrlhf.rollout.group import Group, episodes_of, groups_of
from jaxrlhf.rollout.player import Player
from jaxrlhf.runtime import hosts, runner, signals

# Tools are waited for this share of a decoding call's time, so that episodes with quick tools join the next call.
_PATIENCE = 0.05
_LEAST_WAIT = 0.005  # In seconds.
_MOST_WAITS = 10  # In a row, while the host is at work for episodes that will soon ask for a turn.
_WAVES = 4  # Each wave is scored by itself, and may leave a microbatch part empty.


class GroupQueue:
    """All hosts make the same calls, from the main thread."""

    def __init__(self, engine: Engine, players: Sequence[Player]) -> None:
        """`players` has one for each task."""
        self._engine = engine
        self._players = players
        self._environments = list(dict.fromkeys(player.environments for player in players if player.environments))
        self.follows_a_clock = engine.works_in_background or bool(self._environments)
        self._is_spread = self.follows_a_clock and hosts.count() > 1
        self.groups: dict[int, Group] = {}  # By number: those that have not been taken.
        self._ended: list[Group] = []  # The same on all hosts.
        self._patience = _LEAST_WAIT
        # Only the event loop touches these.
        self._tasks: dict[Group, list[asyncio.Task]] = {}
        self._just_ended: list[Group] = []
        self._error: Exception | None = None
        self._busy: set[int] = set()  # Episodes that wait for something other than the engine.
        self._requests: collections.Counter[int] = collections.Counter()  # By episode. An agent may have several.
        self._none_busy = asyncio.Event()
        self._may_sample = asyncio.Event()

    def take(self, count: int, new: list[Group], version: int, due: Collection[int] = ()) -> Iterator[list[Group]]:
        """Starts the `new` groups, and gives `count` that have ended: those numbered in `due`, and the first others.

        If the engine works in the background, they come in several waves, so that scoring can begin.
        """
        self._engine.resume(version)
        self._start(new)
        self._ended.sort(key=lambda group: group.number)
        wave = math.ceil(count / _WAVES) if self._engine.works_in_background else count
        others = count - len(due)  # How many groups that are not due it may still choose.
        chosen: list[Group] = []
        try:
            while True:
                self._look(self._patience)
                first_others = self._first_ended(due)[:others]
                others -= len(first_others)
                ended_due = [group for group in self._ended if group.number in due]
                for group in ended_due + first_others:
                    self._remove(group)
                    chosen.append(group)
                if len(chosen) == count:
                    break
                if len(chosen) >= wave:
                    yield _completed(chosen)
                    count -= len(chosen)
                    chosen = []
                start = time.monotonic()
                self._engine.advance(gather=self._is_spread)
                seconds = time.monotonic() - start
                if seconds > _LEAST_WAIT:  # Otherwise it had nothing to decode.
                    self._patience = max(_PATIENCE * seconds, _LEAST_WAIT)
        finally:
            # Single turns wait during an evaluation, so that a run repeats exactly. Episodes with tools go on, since
            # they may hold something that the evaluation's episodes need, such as a place in a semaphore.
            has_failed = len(chosen) != count  # Then no request may be left behind for the engine's next user.
            if has_failed or not self.follows_a_clock:
                runner.call_soon(self._may_sample.clear)
            self._engine.pause()
        self._look(0)  # The interrupted episodes take in their tokens.
        yield _completed(chosen)

    def close(self) -> None:
        """Gives up the groups that have not been taken."""
        runner.call_soon(self._cancel_tasks)
        for group in self.groups.values():
            _release(group)

    def _start(self, groups: list[Group]) -> None:
        self.groups |= {group.number: group for group in groups}
        own = [group for group in groups if self._is_own(group)]
        for each in self._environments:
            each.recycle()
        for group in own:
            environments = self._player_of(group).environments
            if environments and not environments.agent:
                group.sessions = [environments.session(episode.problem, in_play=True) for episode in group.episodes]
        runner.call_soon(self._create_tasks, own)

    def _player_of(self, group: Group) -> Player:
        return self._players[group.episodes[0].task]

    def _is_own(self, group: Group) -> bool:
        """Whether this host plays the group."""
        host = 0 if self._engine.works_in_background else group.number % hosts.count()
        return not self._is_spread or host == jax.process_index()

    def _first_ended(self, due: Collection[int]) -> list[Group]:
        """The groups that have ended and are not due, with the failed ones last.

        Failed groups end soonest, and would crowd out all others. So they are left out while any group still plays.
        """
        others = [group for group in self._ended if group.number not in due]
        sound = [group for group in others if not group.has_failed]
        if len(self._ended) < len(self.groups):
            return sound
        return sound + [group for group in others if group.has_failed]

    def _remove(self, group: Group) -> None:
        self._ended.remove(group)
        _release(group)
        del self.groups[group.number]

    def _look(self, patience: float) -> None:
        """Learns which groups have ended, on any host."""
        ended = self._gather_ended(patience) if self._is_spread else self._wait_for_episodes(patience)
        self._ended += sorted(ended, key=lambda group: group.number)

    def _gather_ended(self, patience: float) -> list[Group]:
        """The groups that have just ended on all hosts. It fills in the episodes that other hosts have played."""
        shares = hosts.gather_results(lambda: [(g.number, g.as_data()) for g in self._wait_for_episodes(patience)])
        ended = []
        for host, share in enumerate(shares):
            for number, data in share:
                group = self.groups[number]
                ended.append(group)
                if host != jax.process_index():
                    group.take_data(data)
                if self._player_of(group).rollout.has_environment:
                    for episode in group.episodes:
                        episode.host = host
        return ended

    def _wait_for_episodes(self, patience: float) -> list[Group]:
        settled = runner.start(self._settle(patience))
        while True:
            done, _ = runner.wait([settled])
            if self._environments and signals.stop_requested():  # Ctrl-C may have ended a tool's subprocess.
                raise Interrupted("The step's episodes were not waited for.")
            if done:
                return settled.result()

    # The rest runs on the event loop. It runs callbacks in order, so an episode that an engine has just answered has
    # made its next request, or has called a tool, by the time that `_settle` starts.

    async def _settle(self, patience: float) -> list[Group]:
        """Waits briefly for busy episodes to ask for their next turns. Gives the groups that have just ended here."""
        for _ in range(_MOST_WAITS):
            if not (self._busy and patience):
                break
            self._none_busy.clear()
            worked = time.process_time()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._none_busy.wait(), patience)
            if time.process_time() - worked < patience / 2:  # They wait for something else, which may take long.
                break
        if self._error:
            raise self._error
        ended, self._just_ended = self._just_ended, []
        return ended

    def _create_tasks(self, groups: list[Group]) -> None:
        self._may_sample.set()
        for group in groups:
            indices = range(len(group.episodes))
            self._busy.update(group.place_of(index) for index in indices)
            self._tasks[group] = [asyncio.create_task(self._play(group, index)) for index in indices]

    def _cancel_tasks(self) -> None:
        for tasks in self._tasks.values():
            for task in tasks:
                task.cancel()

    async def _play(self, group: Group, index: int) -> None:
        try:
            await self._player_of(group).play(group, index, self._sample)
        except Exception as error:
            self._error = self._error or error
        finally:
            self._not_busy(group.place_of(index))
        group.playing -= 1
        if not group.playing:
            del self._tasks[group]
            self._just_ended.append(group)

    async def _sample(self, request: Request) -> Result:
        assert request.episode is not None
        self._requests[request.episode] += 1
        self._not_busy(request.episode)
        try:
            await self._may_sample.wait()
            return await self._engine.sample(request)
        finally:
            self._requests[request.episode] -= 1
            if not self._requests[request.episode]:
                del self._requests[request.episode]
                self._busy.add(request.episode)

    def _not_busy(self, episode: int) -> None:
        self._busy.discard(episode)
        if not self._busy:
            self._none_busy.set()


def play_all(
    engine: Engine,
    player: Player,
    prompts: Sequence[Prompt],
    samples: int,
    temperature: float,
    seeds: Sequence[int],
    version: int = 0,
) -> list[Episode]:
    """Each prompt's episodes, played to their ends."""
    with contextlib.closing(GroupQueue(engine, [player])) as queue:
        waves = queue.take(len(prompts), groups_of(prompts, samples, temperature, seeds), version)
        return episodes_of([group for wave in waves for group in wave])


def _completed(groups: list[Group]) -> list[Group]:
    score_stopped(episodes_of(groups))
    return groups


def _release(group: Group) -> None:
    for session in group.sessions:
        session.in_play = False
