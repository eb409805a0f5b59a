from credit.estimators import TTRL
from tests.helpers import batch


def test_answers_are_read_from_the_text():
    texts = ["5 so 1,000.", r"\boxed{1000.0}", "it is 1000", r"3, or \boxed{\frac{1}{2}}", "none", "x2 is -0.50", "100"]
    assert TTRL().answers(batch([[1]] * 7, [0] * 7, [0] * 7, completion=texts)) == [
        "1000",
        "1000",
        "1000",
        r"\frac{1}{2}",
        None,
        "-0.5",
        "100",
    ]
