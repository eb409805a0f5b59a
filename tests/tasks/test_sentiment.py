from credit import Task


def test_sentiment_holds_out_its_own_prompts():
    train, held_out = Task.build("sentiment").data()
    assert len(set(train)) == 32
    assert len(set(held_out) - set(train)) == 16
