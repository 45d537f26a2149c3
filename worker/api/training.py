"""The verbs of an experiment's trainer, and of those who run it."""

from functools import partial

from rollq.worker import experiment_messages as messages
from rollq.worker.api import administering
from rollq.worker.api.call import Call, Reply
from rollq.worker.messages import Update
from rollq.worker.store.delivery import consumers
from rollq.worker.store.experiments import evaluations, reports, rollback, settings, steps, versions
from rollq.worker.store.ledger import Ledger, Memo


async def resume(call: Call) -> Reply:
    request = messages.Resume.parse(call.body)
    while not (
        reply := await call.change(lambda one: None if rollback.go_on(one) else steps.resume(one, request))
    ):
        pass
    return reply


async def announce(call: Call) -> Reply:
    request = messages.Announce.parse(call.body)
    return await call.once(request, lambda ledger: versions.describe(steps.announce(ledger, request)))


async def saved(call: Call) -> Reply:
    request = messages.Saved.parse(call.body)
    while not await call.change(partial(steps.saved, request=request)):
        pass
    return {}


async def evaluate(call: Call) -> Reply:
    request = messages.Evaluate.parse(call.body)

    def work(ledger: Ledger) -> None:
        consumers.settle(ledger, request)
        evaluations.begin(ledger, request)

    await call.change(work)
    return {}


async def figures(call: Call) -> Reply:
    request, room = messages.Figures.parse(call.body), call.worker.connection.message_bytes
    whole = await call.look(partial(reports.figures, request=request))
    return {"size": len(whole), "data": whole[request.start : request.start + room]}


async def history(call: Call) -> Reply:
    request, room = messages.History.parse(call.body), call.worker.connection.message_bytes
    return await call.look(lambda ledger: reports.history(ledger, request, room))


async def declare(call: Call) -> Reply:
    config = messages.Declare.parse(call.body).config
    return await administering.create(call, config.name, partial(settings.declare, config=config))


async def update(call: Call) -> Reply:
    request = Update.parse(call.body)
    await call.once(request, partial(settings.update, changes=request.changes))
    return await administering.describe(call)


async def roll_back(call: Call) -> Reply:
    request = messages.AtStep.parse(call.body)

    def take_a_step(ledger: Ledger) -> bool:
        # A late copy must not undo the work of the trainer that has started since.
        if ledger.has_applied(request.request_id):
            return rollback.go_on(ledger)
        if rollback.begin(ledger, request.step):
            ledger.remember({Memo.CHANGE.of(request.request_id): None})
        return True

    while await call.change(take_a_step):
        pass
    return {}


VERBS = {
    "resume": resume,
    "announce": announce,
    "saved": saved,
    "evaluate": evaluate,
    "figures": figures,
    "history": history,
    "declare_experiment": declare,
    "update_experiment": update,
    "rollback": roll_back,
}
