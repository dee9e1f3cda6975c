# %% [markdown]
# # A LlamaIndex Workflow
#
# A History is a value, so steps can hand it on in events and never share state.

# %%
from llama_index.core.async_utils import asyncio_run
from llama_index.core.workflow import Event, StartEvent, StopEvent, Workflow, step

from turnchain import History, Model, starter_model

model = Model(starter_model(), n_ctx=1024, max_tokens=24, temperature=0, overflow="trim")


class Drafted(Event):
    history: History


class Slogan(Workflow):
    @step
    async def draft(self, event: StartEvent) -> Drafted:
        return Drafted(history=(await model.agenerate(f"Write a slogan for {event.product}.")).history)

    @step
    async def review(self, event: Drafted) -> StopEvent:
        return StopEvent(await model.agenerate("Say what is good about it.", history=event.history))


async def main():
    return await Slogan(timeout=300).run(product="a bicycle")


# %%
reply = asyncio_run(main())
reply.history.show()
assert reply.receipt.messages_sha256 == reply.history[:2].sha256
