# %% [markdown]
# # Structured extraction in a batch
#
# The prompts decode together, and the schema is enforced while sampling. A failure takes only its own place in the
# list.

# %%
from pydantic import BaseModel, Field

from turnchain import Model, starter_model


class Person(BaseModel):
    name: str = Field(max_length=30)
    age: int = Field(ge=0, le=120)


notes = ["Ana Lima is 34 years old.", "Ben Okafor turned 51 in May.", "Chen Wei, aged 28, is a pilot."]
model = Model(starter_model(), max_tokens=64, temperature=0)

# %%
replies = model.batch(notes, system_prompt="Give the name and age as JSON.", schema=Person, return_exceptions=True)
people = [reply.parsed for reply in replies if not isinstance(reply, Exception)]
print(people)
assert len(people) == 3
