// The side panel: the legends, the list of layers, and every value of one token.

function makeLegend(names, scale) {
  const levels = [];
  for (let level = scale.signed ? -content.maxLevel : 0; level <= content.maxLevel; level++) levels.push(level);
  const bar = element("div", { className: "bar" });
  bar.style.background = stripes(levels.map((level) => content.colours[level]));
  const isClipped = scale.largest > scale.limit;
  const limit = formatNumber(scale.limit, 3);
  const low = scale.signed ? `${isClipped ? "≤ " : ""}-${limit}` : "0";
  const high = `${isClipped ? "≥ " : ""}${limit}`;
  const ends = element("div", { className: "axis" }, element("span", {}, low), element("span", {}, high));

  let title = names.join(", ");
  if (subtractedLayer()) title += ` minus ${subtractedLayer().name}`;
  if (byId("centred").checked) title += ", centred";
  return element("div", { className: "legend" }, element("b", {}, title), bar, ends);
}

function drawLegends() {
  const namesByScale = new Map();
  for (const [layer, scale] of state.scales) namesByScale.set(scale, [...(namesByScale.get(scale) ?? []), layer.name]);
  const nodes = Array.from(namesByScale, ([scale, names]) => makeLegend(names, scale));
  if (state.scales.size > 1) nodes.push(element("div", { className: "quiet" }, "Strips and bars are in this order."));
  byId("legends").replaceChildren(...nodes);
}

function drawLayerList() {
  const rows = state.batch.layers.map((layer) => {
    layer.checkbox = element("input", { type: "checkbox", ariaLabel: `Draw a strip for ${layer.name}` });
    layer.checkbox.onchange = () => {
      const isChecked = layer.checkbox.checked;
      act(() => checkLayer(layer, isChecked));
    };
    layer.button = element("button", { onclick: () => act(() => chooseLayer(layer)) }, layer.name);
    layer.cell = element("td");
    return element("tr", {}, element("td", {}, layer.checkbox), element("td", {}, layer.button), layer.cell);
  });
  const titles = ["strip", "layer", "value"].map((title) => element("th", { className: "quiet" }, title));
  byId("layers").replaceChildren(element("tr", {}, ...titles), ...rows);
}

function markLayerList() {
  for (const layer of state.batch.layers) {
    layer.checkbox.checked = state.checked.has(layer.name) || layer.name === state.chosen;
    layer.button.ariaPressed = String(layer === chosenLayer());
  }
}

// With a position of null, it clears the values.
function showToken(response, position) {
  for (const layer of state.batch.layers) layer.cell.replaceChildren();
  if (position === null) {
    byId("token").replaceChildren(element("span", { className: "quiet" }, "Point at a token, or press n."));
    return;
  }
  const end = endOfCharacter(response.tokens, position, response.row.length);
  const list = (values) => Array.from(values.subarray(position, end), (value) => formatNumber(value)).join(", ");
  let place = `#${response.row.number}, token ${position}`;
  if (!response.isAction[position]) place += ", not written by the policy";
  const text = element("code", {}, JSON.stringify(response.tokens[position]));
  byId("token").replaceChildren(text, element("div", { className: "quiet" }, place));

  for (const layer of state.batch.layers) {
    layer.cell.append(element("div", { className: "raw" }, list(response.arrays[layer.values])));
    if (!response.isAction[position]) continue;
    if (isTransformed() && response.drawn.has(layer)) {
      layer.cell.append(element("div", { className: "drawn quiet" }, `drawn ${list(response.drawn.get(layer))}`));
    }
    if (layer.lossMask !== null && !response.arrays[layer.lossMask][position]) {
      layer.cell.append(element("div", { className: "quiet" }, "not in the loss"));
    }
  }
}

function showCursorToken() {
  showToken(currentResponse(), state.cursor.position);
}
