// The text. Short responses all appear together; long ones one at a time, so that the page stays quick.

const MAX_TOKENS_TOGETHER = 6000;
const BAR_PIXELS = 6;
const SECTION_TOKENS = 200;

function currentResponse() {
  return state.responses.find((response) => response.row === state.cursor.row);
}

// Scrolls the pane alone. scrollIntoView would also move a notebook that holds the page.
function reveal(node, pane) {
  const box = node.getBoundingClientRect();
  const view = pane.getBoundingClientRect();
  if (box.top < view.top || box.bottom > view.bottom) pane.scrollTop += box.top - view.top - view.height / 3;
}

function searchPattern() {
  const query = byId("search").value;
  return query ? new RegExp(query.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"), "giu") : null;
}

// Each match of the search, as the positions [first, last] of its tokens.
function matchesIn(tokens) {
  const pattern = searchPattern();
  if (!pattern) return [];
  let position = -1;
  let characters = 0; // up to the end of the token at `position`
  const positionOf = (offset) => {
    while (characters <= offset) characters += tokens[++position].length;
    return position;
  };
  const matches = tokens.join("").matchAll(pattern);
  return Array.from(matches, (match) => [positionOf(match.index), positionOf(match.index + match[0].length - 1)]);
}

// A character of several tokens stands under the first, and the others have no text. This is the position after them.
function endOfCharacter(tokens, position, stop) {
  let end = position + 1;
  while (end < stop && tokens[end] === "") end++;
  return end;
}

function backgroundOf(response, layers, first, end) {
  const images = layers.map((layer) => {
    const values = Array.from(response.drawn.get(layer).subarray(first, end));
    const levels = values.map((value) => levelOf(value, state.scales.get(layer)));
    const colours = levels.map((level) => (level || layers.length === 1 ? content.colours[level] : EMPTY_COLOUR));
    return layers.length === 1 && colours.length === 1 ? colours[0] : stripes(colours);
  });
  if (layers.length === 1) return images[0];
  const bars = images.map((image, index) => {
    const fromBottom = (layers.length - 1 - index) * BAR_PIXELS;
    return `${image} left bottom ${fromBottom}px / 100% ${BAR_PIXELS - 1}px no-repeat`;
  });
  return bars.join(", ");
}

function makeSpan(text) {
  const span = document.createElement("span");
  text.split("\n").forEach((line, index) => {
    if (index) span.append(element("i", { className: "break" }), "\n");
    span.append(line);
  });
  return span;
}

// By position, the number of each turn that begins there.
function turnsOf(response) {
  const numbers = new Map();
  if (state.batch.turns === null) return numbers;
  let current = null;
  response.arrays[state.batch.turns].forEach((turn, position) => {
    if (!response.isAction[position] || turn === current) return;
    current = turn;
    numbers.set(position, numbers.size + 1);
  });
  return numbers;
}

function makeText(response) {
  const layers = byId("stack").checked ? shownLayers() : [chosenLayer()];
  const lossMask = layers.length === 1 && layers[0].lossMask !== null ? response.arrays[layers[0].lossMask] : null;
  const turns = turnsOf(response);
  const [start, stop] = windowOf(response.row.length);
  const text = element("div", { className: "text", dir: "auto" });
  text.style.setProperty("--bars", `${layers.length > 1 ? layers.length * BAR_PIXELS : 0}px`);
  response.spans = [];
  let section = text.appendChild(element("div"));
  for (let position = start, end; position < stop; position = end) {
    end = endOfCharacter(response.tokens, position, stop);
    if (turns.has(position)) section.append(element("b", { className: "turn" }, `[${turns.get(position)}]`));
    const span = makeSpan(response.tokens[position]);
    span.position = position;
    if (response.isAction[position]) {
      span.style.background = backgroundOf(response, layers, position, end);
      if (lossMask && !lossMask[position]) span.className = "dropped";
    } else {
      span.className = "foreign";
    }
    for (let member = position; member < end; member++) response.spans[member] = span;
    section.append(span);
    // The browser lays out only the sections that are in view. They end at line breaks, so the text looks the same.
    if (section.childNodes.length >= SECTION_TOKENS && response.tokens[position].endsWith("\n")) {
      section.className = "section";
      section = text.appendChild(element("div"));
    }
  }
  for (const [first, last] of matchesIn(response.tokens)) {
    for (let position = first; position <= last; position++) response.spans[position]?.classList.add("match");
  }

  const positionAt = (event) => event.target.closest("span")?.position ?? null;
  text.onmouseover = (event) => showToken(response, positionAt(event));
  text.onmouseleave = showCursorToken;
  text.onclick = (event) => act(() => positionAt(event) !== null && moveTo(response.row, positionAt(event)));
  return text;
}

function makeHeading(row) {
  const parts = [describeOutcome(row), `${row.length.toLocaleString()} tokens`];
  if (row.tied) parts.push("tied group");
  if (row.source !== undefined) parts.push(row.source);
  if (row.disagreement !== undefined) parts.push(`disagreement ${formatNumber(row.disagreement, 2)}`);
  return element("div", { className: "heading quiet" }, parts.join(" · "));
}

function drawReader() {
  let tokenCount = 0;
  for (const response of state.responses) {
    const [start, stop] = windowOf(response.row.length);
    tokenCount += stop - start;
    response.spans = null;
  }
  const drawn = tokenCount <= MAX_TOKENS_TOGETHER ? state.responses : [currentResponse()];
  const nodes = [];
  drawn.forEach((response, index) => {
    const { row } = response;
    const previous = drawn[index - 1]?.row;
    if (previous?.prompt !== row.prompt || previous.group !== row.group) {
      nodes.push(element("div", { className: "prompt", dir: "auto" }, state.batch.prompts[row.prompt]));
    }
    response.heading = makeHeading(row);
    nodes.push(response.heading, makeText(response));
  });
  if (!drawn.length) nodes.push(element("p", {}, "No response passes the filters and the search."));
  byId("reader").replaceChildren(...nodes);
  // A long prompt shows its end, which is where the question is.
  for (const prompt of byId("reader").querySelectorAll(".prompt")) prompt.scrollTop = prompt.scrollHeight;
}

function markReader() {
  const response = currentResponse();
  if (!response) return;
  if (!response.spans) {
    drawReader();
    byId("reader").scrollTop = 0;
  }
  byId("reader").querySelector(".cursor")?.classList.remove("cursor");
  const span = response.spans[state.cursor.position];
  span?.classList.add("cursor");
  reveal(span ?? response.heading, byId("reader"));
}
