// The overview: a strip for each response and layer, on one axis of positions.

const EMPTY_COLOUR = "#8882";

function describeOutcome(row) {
  const outcome = row.reward === null ? "unscored" : `reward ${formatNumber(row.reward, 3)}`;
  return `#${row.number} ${outcome}${row.truncated ? ", cut off" : ""}`;
}

function overviewWindow() {
  return windowOf(Math.max(0, ...state.responses.map((response) => response.row.length)));
}

// Where several tokens share a pixel, it shows the one of largest magnitude, so that no peak is averaged away.
function strongestPosition(values, start, stop) {
  let strongest = start;
  for (let position = start + 1; position < stop; position++) {
    if (Math.abs(values[position]) > Math.abs(values[strongest] || 0)) strongest = position;
  }
  return strongest;
}

function positionsInColumn(column, columns, length) {
  const [start, stop] = overviewWindow();
  const first = start + Math.floor((column * (stop - start)) / columns);
  const end = start + Math.floor(((column + 1) * (stop - start)) / columns);
  return [first, Math.min(Math.max(end, first + 1), length)];
}

function stripHeight() {
  return Math.max(4, Math.floor(15 / shownLayers().length));
}

function paintStrips(canvas, response, ranges) {
  const layers = shownLayers();
  const height = stripHeight();
  canvas.width = ranges.length;
  canvas.height = height * layers.length;
  canvas.style.height = `${canvas.height}px`;
  const context = canvas.getContext("2d");
  layers.forEach((layer, index) => {
    const values = response.drawn.get(layer);
    const scale = state.scales.get(layer);
    ranges.forEach(([first, end], column) => {
      if (first >= values.length) return;
      const level = levelOf(values[strongestPosition(values, first, Math.min(end, values.length))], scale);
      context.fillStyle = level ? content.colours[level] : EMPTY_COLOUR;
      context.fillRect(column, index * height, 1, height - 1);
    });
  });
}

// The token that the pixel under the mouse shows, or null beyond the response's end.
function positionUnder(event, canvas, response) {
  const box = canvas.getBoundingClientRect();
  const column = Math.max(0, Math.floor(((event.clientX - box.left) / box.width) * canvas.width));
  const [first, end] = positionsInColumn(column, canvas.width, response.row.length);
  if (first >= end) return null;
  const layers = shownLayers();
  const layer = layers[Math.floor((event.clientY - box.top) / stripHeight())] ?? layers[0];
  return strongestPosition(response.drawn.get(layer), first, end);
}

function makeStrip(response, previous) {
  const { row } = response;
  const canvas = element("canvas");
  canvas.onclick = (event) => act(() => moveTo(row, positionUnder(event, canvas, response)));
  canvas.onmousemove = (event) => showToken(response, positionUnder(event, canvas, response));
  canvas.onmouseleave = showCursorToken;
  const label = element("button", { onclick: () => act(() => moveTo(row, null)) }, describeOutcome(row));
  const strip = element("div", { className: "strip" }, label, element("div", { className: "track" }, canvas));
  strip.classList.toggle("new-group", !byId("sort").value && previous !== undefined && previous.row.group !== row.group);
  return strip;
}

function drawOverview() {
  const [start, stop] = overviewWindow();
  state.responses.forEach((response, index) => (response.strip = makeStrip(response, state.responses[index - 1])));
  const ticks = [start, Math.round((start + stop) / 2), stop].map((tick) => element("span", {}, tick.toLocaleString()));
  const axisTrack = element("div", { className: "axis" }, ...ticks);
  const axis = element("div", { className: "strip" }, element("span", { className: "axis" }, "position"), axisTrack);
  byId("overview").replaceChildren(...state.responses.map((response) => response.strip), axis);

  const columns = Math.max(1, Math.min(stop - start, axisTrack.clientWidth));
  const ranges = Array.from({ length: columns }, (_, column) => positionsInColumn(column, columns, stop));
  for (const response of state.responses) paintStrips(response.strip.querySelector("canvas"), response, ranges);
}

function markOverview() {
  byId("overview").querySelector(".marker")?.remove();
  const { row, position } = state.cursor;
  for (const response of state.responses) response.strip.classList.toggle("current", response.row === row);
  const response = currentResponse();
  if (!response) return;
  reveal(response.strip, byId("overview"));
  if (position === null) return;
  const [start, stop] = overviewWindow();
  const marker = element("div", { className: "marker" });
  marker.style.left = `${(100 * (position + 0.5 - start)) / (stop - start)}%`;
  response.strip.querySelector(".track").append(marker);
}
