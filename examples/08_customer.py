"""A task in the manner of tau2-bench: tools with state, a customer, and the final state as reward.

The customer is a frozen copy of the model. Run it with `python examples/08_customer.py`.
"""

from typing import Any

import callgrove as cg

RULES = "You work for a shop. Check an order's status first, and never cancel a shipped one."
CUSTOMER = "You are a shop's customer. You want order {} cancelled. Say one short sentence."
ASK = "Please cancel my order"  # A small customer talks as the shop unless its line is begun.


def requests(count: int = 200) -> list[dict[str, Any]]:
    return [{"prompt": CUSTOMER.format(1000 + n), "order": 1000 + n} for n in range(count)]


@cg.with_tasks(requests)
async def rollout(task: cg.Task, ctx: cg.Context, *, exchanges: int = 2) -> bool:
    wanted = task.extra["order"]
    orders = dict.fromkeys(range(wanted - 2, wanted + 3), "open")
    if wanted % 3 == 0:
        orders[wanted] = "shipped"
    goal = orders | ({wanted: "cancelled"} if orders[wanted] == "open" else {})

    def get_status(number: int) -> str:
        """Say whether an order is open or shipped."""
        return orders.get(number, "unknown")

    def cancel_order(number: int) -> str:
        """Cancel an order by its number."""
        if number not in orders:
            raise cg.BadCall(f"There is no order {number}.")
        orders[number] = "cancelled"
        return "Cancelled."

    agent: list[Any] = [{"role": "system", "content": RULES}]
    customer: list[Any] = list(task.messages)  # The agent is never shown these.
    for _ in range(exchanges):
        customer.append(said := await ctx.chat(customer, policy="user", max_tokens=24, prefill=ASK))
        agent.append({"role": "user", "content": said.content})
        agent += await cg.use_tools(agent, ctx, [get_status, cancel_order], turns=3, max_tokens=48)
        if "cancelled" in orders.values() or not isinstance(agent[-1], cg.Reply):
            break
        customer.append({"role": "user", "content": agent[-1].content})
    return orders == goal


def main(**settings: Any) -> None:
    frozen = {"policies.user.trainable": False}
    own = {"model": "ibm-granite/granite-4.0-350m", "steps": 10, **frozen}
    result = cg.train(own, rollout=rollout, **settings)
    print(f"Held-out success went from {result.eval_before} to {result.eval_after}.")


if __name__ == "__main__":
    main()
