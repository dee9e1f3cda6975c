from tests.support.samples import chat, words


def test_everything_is_kept_when_everything_fits(model):
    window = model.fit_passages(chat(25) + "Why?", ["first", "second"])
    assert not window.dropped
    assert window.history[-1].content.endswith("[1] first\n\n[2] second\n\nQuestion: Why?")
    assert window.source[-1].content == "Why?"


def test_the_lowest_ranked_go_first_and_the_budget_is_used(model):
    window = model.fit_passages(chat(100) + "Why?", [words(170, seed) for seed in range(9)])
    *whole, last = window.passages
    assert [passage.index for passage in window.passages] == list(range(len(whole) + 1))
    assert whole and not any(passage.shortened for passage in whole) and last.shortened
    assert model.prompt_budget() - 3 <= window.tokens == model.count(window) <= model.prompt_budget()


def test_the_historys_cut_does_not_depend_on_the_passages(model):
    cuts = {model.fit_passages(chat(100) + "Why?", [words(size)]).dropped for size in (5, 200, 100_000)}
    assert len(cuts) == 1


def test_a_question_larger_than_the_historys_share_is_kept(model):
    window = model.fit_passages(chat(9) + words(700), [words(900)])
    assert len(window.history) == 1 and window.passages[0].shortened
