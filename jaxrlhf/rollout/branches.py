"""Makes an episode of an agent's calls. Each sampled token is in one branch's mask."""

import dataclasses

from jaxrlhf.data.episode import Branch, Episode
from jaxrlhf.data.examples import Prompt
from jaxrlhf.rollout.history import Exchange
from jaxrlhf.rollout.model_calls import ModelCall


def write_calls(episode: Episode, calls: list[ModelCall]) -> None:
    """Writes the calls into the episode. A reply that the agent never got had no part in it, and is only counted."""
    read = [call for call in calls if call.is_read]
    episode.counts["episode/unread_replies"] = len(calls) - len(read)
    for number, chain in enumerate(_chains(read)):
        first = chain[0].exchange
        branch = _as_branch(chain)
        if number:
            episode.branches.append(branch)
        else:
            episode.problem = _opened_by(first, episode.problem)
            episode.completion_ids = branch["completion_ids"]
            episode.completion_mask = branch["completion_mask"]
            episode.logprobs = branch["logprobs"]
            episode.turns = branch["messages"][len(first.messages) :]
        if chain[-1] is read[-1]:
            episode.completion = chain[-1].exchange.text
            episode.last_turns = branch["messages"][_common_messages(read[0].exchange, first) :]
        for call in chain:
            _add_turn(episode, call)


def _chains(calls: list[ModelCall]) -> list[list[ModelCall]]:
    """The calls of each branch. The first call that goes on from a reply stays in its branch, and others start one."""
    chains: list[list[ModelCall]] = []
    by_tip: dict[Exchange | None, list[ModelCall]] = {}
    for call in calls:
        chain = by_tip.pop(call.exchange.parent, [])
        if not chain:
            chains.append(chain)
        chain.append(call)
        by_tip[call.exchange] = chain
    return chains


def _as_branch(chain: list[ModelCall]) -> Branch:
    first = chain[0].exchange
    branch = Branch(prompt_ids=first.prompt_ids, completion_ids=[], completion_mask=[], logprobs=[], messages=[])
    for call in chain:
        exchange = call.exchange
        assert exchange.reply
        appended = exchange.prompt_ids[len(first.prompt_ids) + len(branch["completion_ids"]) :]
        branch["completion_ids"] += [*appended, *exchange.ids]
        branch["completion_mask"] += [False] * len(appended) + [True] * len(exchange.ids)
        branch["logprobs"] += [0.0] * len(appended) + call.sampled.logprobs
        branch["messages"] += [*exchange.messages[len(branch["messages"]) :], exchange.reply.message]
    return branch


def _common_messages(one: Exchange, other: Exchange) -> int:
    """How many of their first messages are the same."""
    count = 0
    for first, second in zip(one.messages, other.messages, strict=False):
        if first != second:
            break
        count += 1
    return count


def _add_turn(episode: Episode, call: ModelCall) -> None:
    assert call.exchange.reply
    before = len(episode.versions)
    episode.routing |= {before + start: experts for start, experts in call.sampled.routing.items()}
    episode.versions += call.sampled.versions
    episode.end_turn()
    episode.counts["tools/calls"] += len(call.exchange.reply.message.get("tool_calls", ()))
    episode.counts["episode/withheld_calls"] += call.exchange.withheld_calls
    episode.counts["episode/cut_turns"] += call.exchange.reply.finish == "length"


def _opened_by(first: Exchange, row: Prompt) -> Prompt:
    """The row with the agent's first request as the actor's prompt.

    Rewards still get the row's prompt. If it has none, they get the agent's first messages.
    """
    options = dict(row.template_options)
    if first.chat.tools:
        options["tools"] = first.chat.tools
    opened = dataclasses.replace(row, ids=first.prompt_ids, actor_turns=first.messages, template_options=options)
    if row.content:
        return opened
    reward_turns = first.messages
    if row.reward_turns:  # Its source has a `reward_prompt`.
        reward_turns = row.reward_turns + [message for message in first.messages if message["role"] != "system"]
    return dataclasses.replace(opened, content=first.messages, reward_turns=reward_turns)
