// What is on the screen, and the values and colours that follow from it. It mirrors credit/views/layers.py.

const state = {
  batch: null,
  checked: new Set(content.shown), // the names of the layers that have a strip
  chosen: content.shown[0], // the name of the layer that colours the text
  screens: [], // the responses that pass the filters, sorted, as lists that each fill the overview
  screenIndex: 0,
  responses: [], // those of the current screen, loaded
  scales: new Map(),
  cursor: { row: null, position: null },
};
const ROUNDING_ERROR = 1e-5; // relative to a layer's own size

function numberIn(id, fallback) {
  const value = byId(id).valueAsNumber;
  return Number.isNaN(value) ? fallback : value;
}

function formatNumber(value, digits = 4) {
  return String(Number(value.toPrecision(digits)));
}

function layerNamed(name) {
  return state.batch.layers.find((layer) => layer.name === name);
}

function subtractedLayer() {
  return layerNamed(byId("minus").value);
}

// The layers that are drawn. One minus itself is left out, unless there is no other.
function shownLayers() {
  const checked = state.batch.layers.filter((layer) => state.checked.has(layer.name) || layer.name === state.chosen);
  const others = checked.filter((layer) => layer !== subtractedLayer());
  if (others.length) return others;
  return checked.length ? checked : state.batch.layers.slice(0, 1);
}

function chosenLayer() {
  const shown = shownLayers();
  return shown.find((layer) => layer.name === state.chosen) ?? shown[0];
}

function isTransformed() {
  return byId("centred").checked || subtractedLayer() !== undefined;
}

// The positions of a response of this length that are drawn, as [start, stop).
function windowOf(length) {
  const start = Math.min(Math.max(Math.floor(numberIn("window-start", 0)), 0), length);
  const stop = Math.min(Math.floor(numberIn("window-stop", length)), length);
  return [start, Math.max(start, stop)];
}

// A layer's values as they are drawn: after subtracting and centring, and 0 off the actions.
function drawnValues(response, layer) {
  const values = Float64Array.from(response.arrays[layer.values]);
  const subtracted = subtractedLayer() && response.arrays[subtractedLayer().values];
  let sum = 0;
  let count = 0;
  for (let position = 0; position < values.length; position++) {
    if (subtracted) values[position] -= subtracted[position];
    if (response.isAction[position] && Number.isFinite(values[position])) {
      sum += values[position];
      count++;
    }
  }
  const mean = byId("centred").checked && count ? sum / count : 0;
  return values.map((value, position) => (response.isAction[position] ? value - mean : 0));
}

function measuredScale(layer) {
  const magnitudes = new Float32Array(state.responses.reduce((total, response) => total + response.row.length, 0));
  let count = 0;
  let signed = false;
  for (const response of state.responses) {
    for (const value of response.drawn.get(layer)) {
      if (value === 0 || !Number.isFinite(value)) continue;
      magnitudes[count++] = Math.abs(value);
      signed ||= value < 0;
    }
  }
  if (count === 0) return { limit: 1, signed: false, largest: 0 };
  const sorted = magnitudes.subarray(0, count).sort();
  const largest = sorted[count - 1];
  const quantile = sorted[Math.floor(content.outlierQuantile * (count - 1))];
  const limit = Math.min(largest, content.outlierFactor * quantile);
  return { limit: Math.max(limit, ROUNDING_ERROR * layer.scale.limit), signed, largest };
}

// Raw values have the whole batch's scale. Centred ones and differences have that of the responses on the screen.
function computeValues() {
  const layers = shownLayers();
  for (const response of state.responses) {
    response.drawn = new Map(layers.map((layer) => [layer, drawnValues(response, layer)]));
  }
  const given = numberIn("limit", 0);
  state.scales = new Map();
  for (const layer of layers) {
    const scale = isTransformed() ? measuredScale(layer) : layer.scale;
    state.scales.set(layer, given > 0 ? { ...scale, limit: given } : scale);
  }

  const estimators = layers.filter((layer) => layer.isEstimator);
  const used = estimators.map((layer) => state.scales.get(layer)).filter((scale) => scale.largest > 0);
  if (!byId("shared").checked || !used.length) return;
  const widest = {
    limit: Math.max(...used.map((scale) => scale.limit)),
    signed: used.some((scale) => scale.signed),
    largest: Math.max(...used.map((scale) => scale.largest)),
  };
  for (const layer of estimators) state.scales.set(layer, widest);
}

// Rounded away from 0, so that even the smallest credit is visible.
function levelOf(value, scale) {
  if (Number.isNaN(value) || value === 0) return 0;
  return Math.sign(value) * Math.ceil(Math.min(Math.abs(value) / scale.limit, 1) * content.maxLevel);
}

// A CSS image with an equal stripe for each colour.
function stripes(colours) {
  const stops = colours.map((colour, index) => `${colour} 0 ${(100 * (index + 1)) / colours.length}%`);
  return `linear-gradient(90deg, ${stops.join(", ")})`;
}
