"""Real episodes, in which a script stands for the model."""

import support

import callgrove as cg
from callgrove.chat.template import ChatTemplate
from callgrove.protocols import Completion
from callgrove.rollouts.background import Background
from callgrove.rollouts.collector import Collector
from callgrove.rollouts.context import Policy
from callgrove.rollouts.player import Player

TEMPLATE = ChatTemplate(support.tokenizer())


class Actor:
    """`say` gives the reply to a prompt's text."""

    def __init__(self, say):
        self.say = say

    async def generate(self, request):
        text = self.say(TEMPLATE.decode(request.prompt_ids))
        ids = (*TEMPLATE.tokenizer.encode(text), TEMPLATE.tokenizer.eos_token_id)
        return Completion(ids, (-1.0,) * len(ids), (0,) * len(ids), "stop")


def in_turn(*replies):
    remaining = iter(replies)
    return lambda prompt: next(remaining)


def groups(rollout, say, tasks=1, context=4096, **settings):
    config = cg.Config(group_size=1, limits={"unscored": 1.0}).updated(settings)
    tasks = [cg.Task(str(n), tuple(support.ask(f"task {n}"))) for n in range(tasks)]
    with Background(60) as background:
        player = Player(Policy(Actor(say), TEMPLATE, context), lambda task, episode: 1.0, config)
        return Collector(player, config, background).collect(rollout, tasks, batch="1")


def episode(rollout, say, **settings):
    (group,) = groups(rollout, say, **settings)
    return (*group.episodes, *group.unscored)[0]
