"""What the tests of views share."""

from html.parser import HTMLParser

from credit import Rollouts
from tests.scorers import AWKWARD, trained_tokenizer


def awkward(family="bytes"):
    count = len(AWKWARD)
    return Rollouts.from_texts(trained_tokenizer(family), [AWKWARD[0]] * count, AWKWARD, [n % 2 for n in range(count)])


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def spans(self):
        return [attributes for tag, attributes in self.tags if tag == "span" and "title" in attributes]
