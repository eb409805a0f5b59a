from credit.tasks.calculator import Calculator


def test_the_calculator_answers_sums_and_rewards_the_right_answer():
    environment = Calculator()
    messages, _ = environment.reset(seed=0, options={"prompt": "What is 7 * 6?", "answer": 42})
    assert messages[-1]["content"] == "What is 7 * 6?"

    observation, reward, terminated, _, _ = environment.step("CALC 7*6")
    assert (observation, reward, terminated) == ("Result: 42", 0, False)

    for action, expected in {"ANSWER 42": (1, True), "ANSWER 421": (0, True), "CALC __import__": (0, False)}.items():
        _, reward, terminated, _, _ = environment.step(action)
        assert (reward, terminated) == expected
