"""What the tests of views share."""

import base64
import json
import re
import zlib
from html.parser import HTMLParser

import numpy as np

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


def explorer_content(html):
    """What an explorer's page, or a page that embeds one, holds. Each batch gets its `tokens` and its `values`."""
    frames = [attributes["srcdoc"] for tag, attributes in Page(html).tags if tag == "iframe"]
    page = frames[0] if frames else html
    content = json.loads(re.search(r'id="content">(.*?)</script>', page)[1])
    blocks = [zlib.decompress(base64.b64decode(text)) for text in re.findall(r'id="block-\d+">(.*?)<', page)]
    blocks = [np.frombuffer(block, np.uint8).reshape(4, -1).T.tobytes() for block in blocks]
    for batch in content["batches"]:
        table = batch["responses"]
        batch["tokens"] = []
        batch["values"] = {layer["name"]: [] for layer in batch["layers"]}
        for block, offset, length in zip(table["block"], table["offset"], table["length"], strict=True):
            words = np.frombuffer(blocks[block], "<i4")[offset : offset + length]
            batch["tokens"].append([batch["vocabulary"][word] for word in words])
            arrays = np.frombuffer(blocks[block + 1], "<f4").reshape(batch["arrayCount"], -1)
            for layer in batch["layers"]:
                batch["values"][layer["name"]].append(arrays[layer["values"], offset : offset + length].tolist())
    return content
