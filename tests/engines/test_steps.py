"""The choice of the next step, with no engine behind it."""

from types import SimpleNamespace

from turnchain.engines.local.chunks import LONGEST
from turnchain.engines.local.steps import Company, Phase, Read, Write, may_start, next_step


def reading(backlog):
    return SimpleNamespace(phase=Phase.READING, backlog=backlog, company=Company.STEPS)


def writing(backlog=1, company=Company.STEPS):
    return SimpleNamespace(phase=Phase.WRITING, backlog=backlog, company=company)


def step(*jobs, owed=False, packs=False):
    return next_step(jobs, replies_are_owed=owed, packs=packs)


def test_a_short_prompt_goes_before_a_long_one_and_before_replies():
    assert step(writing(), reading(5000), reading(20), reading(10), owed=True) == Read([reading(20)])


def test_a_long_prompt_and_the_replies_take_turns():
    long = reading(5000)
    assert step(long, writing()) == step(long, owed=True) == Read([long])
    assert step(long, writing(), owed=True) == Write([[writing()]])
    assert step() is None


def test_packing_takes_the_short_prompts_that_fit_one_evaluation():
    jobs = [reading(100), reading(5000), reading(LONGEST - 100), reading(1)]
    assert step(*jobs, packs=True) == Read([jobs[0], jobs[2]])


def test_replies_step_together_if_they_bring_as_many_tokens_and_may_share():
    apart = writing(company=Company.CONTEXT)
    assert step(writing(), writing(3), apart, writing()) == Write([[apart], [writing()] * 2, [writing(3)]])
    assert [len(group) for group in step(*[writing(32)] * 16).groups] == [10, 6]


def test_a_job_that_needs_the_engine_to_itself_neither_joins_nor_is_joined():
    alone = writing(company=Company.NONE)
    assert may_start(alone, []) and may_start(writing(company=Company.CONTEXT), [writing()])
    assert not may_start(alone, [writing()]) and not may_start(writing(), [alone])
