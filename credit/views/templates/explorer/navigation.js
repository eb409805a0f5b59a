// Which responses are listed, and how the cursor moves through them.

const SCREEN_RESPONSES = 16;
const MAX_SCREEN_RESPONSES = 64; // for one large group
const LARGE_SHARE = 0.05;

function isWithin(name, value) {
  const lowest = numberIn(`${name}-min`, null);
  const highest = byId(`${name}-max`) ? numberIn(`${name}-max`, null) : null;
  if (lowest === null && highest === null) return true;
  return value !== null && value >= (lowest ?? -Infinity) && value <= (highest ?? Infinity);
}

function passesFilters(row) {
  const tied = byId("tied").value;
  const source = byId("source").value;
  if (tied && String(row.tied) !== tied) return false;
  if (source && `source ${row.source}` !== source) return false;
  return isWithin("reward", row.reward) && isWithin("length", row.length) && isWithin("disagreement", row.disagreement);
}

// Unscored responses come last in either direction.
function compareRows(key, direction) {
  return (first, second) => {
    if (first[key] === second[key]) return 0;
    if (first[key] === null || second[key] === null) return first[key] === null ? 1 : -1;
    return first[key] < second[key] ? -direction : direction;
  };
}

// In the batch's own order, a screen holds whole groups.
function splitIntoScreens(rows, byGroup) {
  const units = [];
  for (const row of rows) {
    const unit = units.at(-1);
    if (byGroup && unit?.[0].group === row.group && unit.length < MAX_SCREEN_RESPONSES) unit.push(row);
    else units.push([row]);
  }
  const screens = [[]];
  for (const unit of units) {
    if (screens.at(-1).length && screens.at(-1).length + unit.length > SCREEN_RESPONSES) screens.push([]);
    screens.at(-1).push(...unit);
  }
  return screens;
}

async function listResponses() {
  const pattern = searchPattern();
  const rows = [];
  for (const row of responsesOf(state.batch).filter(passesFilters)) {
    if (!pattern || (await textOf(state.batch, row)).search(pattern) >= 0) rows.push(row);
  }
  const [key, direction] = byId("sort").value.split(" ");
  if (key) rows.sort(compareRows(key, Number(direction)));
  state.screens = splitIntoScreens(rows, !key);
}

async function loadScreen(index) {
  const rows = state.screens[index];
  state.responses = await Promise.all(rows.map((row) => loadResponse(state.batch, row)));
  state.screenIndex = index;
  state.cursor = { row: rows[0] ?? null, position: null };
  computeValues();
}

function draw() {
  const before = state.screens.slice(0, state.screenIndex).flat().length;
  const total = state.screens.flat().length.toLocaleString();
  const range = state.responses.length ? `${before + 1}–${before + state.responses.length}` : "0";
  byId("count").textContent = `${range} of ${total}`;
  byId("previous").disabled = state.screenIndex === 0;
  byId("next").disabled = state.screenIndex === state.screens.length - 1;
  drawLegends();
  markLayerList();
  drawOverview();
  drawReader();
  markCursor();
}

function markCursor() {
  markOverview();
  markReader();
  showCursorToken();
}

async function openScreen(index) {
  if (index < 0 || index >= state.screens.length) return;
  await loadScreen(index);
  byId("reader").scrollTop = 0;
  draw();
}

async function moveTo(row, position) {
  const isElsewhere = !state.screens[state.screenIndex].includes(row);
  if (isElsewhere) await loadScreen(state.screens.findIndex((rows) => rows.includes(row)));
  state.cursor = { row, position };
  if (isElsewhere) draw();
  else markCursor();
}

async function moveByResponse(direction) {
  const rows = state.screens.flat();
  const row = rows[rows.indexOf(state.cursor.row) + direction];
  if (row) await moveTo(row, null);
}

async function moveByToken(direction) {
  const { row, position } = state.cursor;
  if (!row) return;
  const [start, stop] = windowOf(row.length);
  const target = position === null ? start : position + direction;
  if (target >= start && target < stop) await moveTo(row, target);
}

// Large is at least half of the scale, and among the response's largest 5%. A flat stretch counts once.
async function largePositions(row) {
  const layer = chosenLayer();
  const values = drawnValues(await loadResponse(state.batch, row), layer);
  const magnitudes = values.map((value) => Math.abs(value) || 0);
  const quantile = magnitudes.slice().sort()[Math.floor((1 - LARGE_SHARE) * magnitudes.length)];
  const threshold = Math.max(quantile, state.scales.get(layer).limit / 2);
  const positions = Array.from(values.keys());
  return positions.filter((position) => magnitudes[position] >= threshold && values[position] !== values[position - 1]);
}

async function matchPositions(row) {
  return matchesIn(await tokensOf(state.batch, row)).map(([first]) => first);
}

// Moves to the nearest position that `positionsIn` gives, going on through the other responses and round the end.
async function jump(positionsIn, direction) {
  const rows = state.screens.flat();
  const current = rows.indexOf(state.cursor.row);
  for (let distance = 0; rows.length && distance <= rows.length; distance++) {
    const row = rows.at((current + direction * distance) % rows.length);
    const [start, stop] = windowOf(row.length);
    const from = distance === 0 ? (state.cursor.position ?? -1) : -direction * Infinity;
    const ahead = (await positionsIn(row))
      .filter((position) => position >= start && position < stop && direction * (position - from) > 0);
    if (ahead.length) return moveTo(row, direction > 0 ? ahead[0] : ahead.at(-1));
  }
}
