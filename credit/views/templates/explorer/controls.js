// The controls and the keys, and the start of the page.

let actions = Promise.resolve();
let pendingActions = 0;

// Loading takes a moment, so actions wait for each other.
function act(action) {
  pendingActions++;
  document.body.ariaBusy = "true";
  actions = actions
    .then(action)
    .catch((error) => (byId("error").textContent = `The page failed: ${error}`))
    .finally(() => (document.body.ariaBusy = String(--pendingActions > 0)));
}

function recolour() {
  computeValues();
  draw();
}

async function relist() {
  await listResponses();
  await openScreen(0);
}

// A lone layer is replaced by the one that is chosen. Several stay, and it joins them.
function chooseLayer(layer) {
  if (!layer) return;
  if (state.checked.size === 1) state.checked.clear();
  state.checked.add(layer.name);
  state.chosen = layer.name;
  byId("stack").checked = false;
  recolour();
}

function checkLayer(layer, isChecked) {
  if (isChecked) state.checked.add(layer.name);
  else if (state.checked.size > 1) state.checked.delete(layer.name);
  if (!state.checked.has(state.chosen)) [state.chosen] = state.checked;
  recolour();
}

// `options` has a [value, text] for each. The choice stays if it is still among them.
function setOptions(select, options, value = select.value) {
  select.replaceChildren(...options.map(([optionValue, text]) => new Option(text, optionValue)));
  select.value = options.some(([optionValue]) => optionValue === value) ? value : "";
}

async function openBatch(index) {
  const batch = content.batches[index];
  if (!batch || batch === state.batch) return;
  const minus = state.batch ? byId("minus").value : content.minus;
  state.batch = batch;
  byId("step").value = index;
  byId("step").ariaValueText = batch.step;
  byId("step-number").textContent = batch.step;
  const facts = batch.facts.flatMap(([label, text]) => [label, element("b", {}, text), " "]);
  byId("facts").replaceChildren(...facts);
  byId("notes").textContent = batch.notes.join(" ");

  const { source, disagreement } = batch.responses;
  const sources = [...new Set(source)].sort();
  const orders = [["", "by group"], ["reward -1", "highest reward"], ["reward 1", "lowest reward"]];
  orders.push(["length -1", "longest"], ["length 1", "shortest"], ["tied 1", "tied groups last"]);
  if (source) orders.push(["source 1", "by data source"]);
  if (disagreement) orders.push(["disagreement -1", "most disagreement"], ["disagreement 1", "least disagreement"]);
  setOptions(byId("sort"), orders);
  setOptions(byId("source"), [["", "all sources"], ...sources.map((name) => [`source ${name}`, name])]);
  setOptions(byId("minus"), [["", "nothing"], ...batch.layers.map((layer) => [layer.name, layer.name])], minus);
  byId("source").hidden = !source;
  byId("disagreement-control").hidden = !disagreement;
  byId("shared-control").hidden = !disagreement;
  drawLayerList();
  await relist();
}

function toggleTheme() {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
}

function toggle(id) {
  byId(id).checked = !byId(id).checked;
  recolour();
}

function toggleDifference() {
  byId("minus").value = subtractedLayer() ? "" : chosenLayer().name;
  recolour();
}

const KEYS = {
  n: () => jump(largePositions, 1),
  p: () => jump(largePositions, -1),
  ArrowRight: () => moveByToken(1),
  ArrowLeft: () => moveByToken(-1),
  j: () => moveByResponse(1),
  k: () => moveByResponse(-1),
  ".": () => openScreen(state.screenIndex + 1),
  ",": () => openScreen(state.screenIndex - 1),
  "]": () => openBatch(content.batches.indexOf(state.batch) + 1),
  "[": () => openBatch(content.batches.indexOf(state.batch) - 1),
  s: () => toggle("stack"),
  c: () => toggle("centred"),
  d: toggleDifference,
  t: toggleTheme,
  "/": () => byId("search").focus(),
  "?": () => (byId("help").open = !byId("help").open),
};
for (let number = 1; number <= 9; number++) KEYS[number] = () => chooseLayer(state.batch.layers[number - 1]);

document.onkeydown = (event) => {
  if (event.key === "Escape") {
    for (const popup of document.querySelectorAll(".popup")) popup.open = false;
    byId("reader").focus({ preventScroll: true });
    event.preventDefault(); // or a search box would be cleared
  } else if (event.key === "Enter" && event.target === byId("search")) {
    act(() => jump(matchPositions, event.shiftKey ? -1 : 1));
  }
  const isTyping = event.target.matches("select, input:not([type=checkbox], [type=range])");
  const movesSlider = event.target === byId("step") && event.key.startsWith("Arrow");
  // On many keyboards a bracket needs AltGr, which some systems report as Ctrl and Alt.
  const isBrowserShortcut = event.metaKey || (event.ctrlKey && !event.altKey) || (event.altKey && event.key.length > 1);
  if (isTyping || movesSlider || isBrowserShortcut || !Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  act(KEYS[event.key]);
};

for (const id of ["stack", "centred", "minus", "limit", "shared"]) byId(id).oninput = () => act(recolour);
for (const id of ["window-start", "window-stop"]) {
  byId(id).oninput = () => act(() => {
    state.cursor.position = null;
    recolour();
  });
}
const FILTERS = ["reward-min", "reward-max", "length-min", "length-max", "disagreement-min"];
for (const id of ["search", "sort", "tied", "source", ...FILTERS]) {
  let latest = 0; // of several keystrokes that wait, only the last needs a search
  byId(id).oninput = () => {
    const keystroke = ++latest;
    act(() => keystroke === latest && relist());
  };
}
byId("step").oninput = () => act(() => openBatch(byId("step").valueAsNumber));
byId("next").onclick = () => act(KEYS["."]);
byId("previous").onclick = () => act(KEYS[","]);
byId("theme").onclick = toggleTheme;
window.onresize = () => act(() => {
  drawOverview();
  markOverview();
});

act(async () => {
  byId("step").max = content.batches.length - 1;
  byId("step-control").hidden = content.batches[0].step === null;
  byId("stack").checked = content.shown.length > 1;
  byId("centred").checked = content.centred;
  byId("shared").checked = content.shared;
  byId("limit").value = content.limit ?? "";
  [byId("window-start").value, byId("window-stop").value] = content.window ?? ["", ""];
  await openBatch(content.batches.length - 1);
  const firstRow = responsesOf(state.batch).find((row) => row.number === content.firstRow);
  if (firstRow) await moveTo(firstRow, null);
});
