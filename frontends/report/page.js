"use strict";
// Every string from the program reaches the page through `append`, so it is always text and never markup.

const data = JSON.parse(document.getElementById("data").textContent);
const state = { kernel: 0 }; // kernels are numbered from the slowest
const FIGURES = ["calls", "count", "bytes", "FLOPs", "floor", "time", "roofline", "order", "instructions"];
const LIVE_ROWS = 100;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, classes, ...children) => fill(document.createElement(tag), { class: classes }, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function onPick(node, action) {
  node.setAttribute("tabindex", 0);
  node.addEventListener("click", action);
  node.addEventListener("keydown", (event) => event.key === "Enter" && action());
  return node;
}

function choose(nodes, isChosen) {
  [...nodes].forEach((node, index) => node.classList.toggle("chosen", isChosen(node, index)));
}

function table(columns, rows) {
  const line = (tag, cells) =>
    html("tr", "", cells.map((cell, index) => html(tag, FIGURES.includes(columns[index]) ? "figure" : "", cell)));
  return html("table", "", html("thead", "", line("th", columns)), html("tbody", "", rows.map((row) => line("td", row))));
}

const pane = (title, classes, ...children) =>
  html("section", `rows ${classes}`, html("h2", "fixed", title), html("div", "scroll", ...children));

// One kernel: the user's source, the HLO and the generated code. A click on either of the first two marks the other.

function kernelDetail(kernel, direction) {
  const keyed = [];
  const line = (text, key, classes = "") => {
    const node = html("div", classes, text);
    if (!key) return node;
    keyed.push({ node, key });
    return onPick(node, () => {
      keyed.forEach((other) => other.node.classList.toggle("chosen", other.key === key));
      const partner = keyed.find((other) => other.key === key && other.node.parentNode !== node.parentNode);
      partner?.node.scrollIntoView({ block: "nearest", inline: "start" });
    });
  };
  const source = html("div", "code", sourceLines(kernel, line));
  const hlo = html("div", "code", kernel.hlo.map(([text, key]) => line(text, key)));
  const code = html("div", "code", html("div", "", kernel.code || "This back end generates no code."));
  return html(
    "div",
    `${direction} wide detail`,
    pane("Source", "source", source),
    pane(["HLO ", html("small", "", kernel.result)], "hlo", hlo),
    pane(["Kernel ", html("small", "", kernel.name)], "generated", code),
  );
}

function sourceLines(kernel, line) {
  if (!kernel.sources.length) return [line("The module gives no source lines for this kernel.")];
  return [...new Set(kernel.sources.map(([file]) => file))].flatMap((file) => {
    const own = kernel.sources.filter(([name]) => name === file).map(([, number]) => number);
    const text = data.files[file];
    const near = own.flatMap((number) => [-2, -1, 0, 1, 2].map((step) => number + step));
    const numbers = [...new Set(near)].filter((n) => n in text || own.includes(n)).sort((a, b) => a - b);
    const lines = numbers.flatMap((number, index) => {
      const shown = `${String(number).padStart(4)}  ${text[number] ?? "(not available)"}`;
      const node = own.includes(number) ? line(shown, `${file}:${number}`, "marked") : line(shown);
      return index && numbers[index - 1] < number - 1 ? [line("   ..."), node] : [node];
    });
    return [line(file, null, "file"), ...lines];
  });
}

// A list beside the detail of the chosen kernel. `mark` shows the choice in the list.
function withDetail(direction, list, mark) {
  let detail = html("p", "hint", "The program has no kernels.");
  const view = html("div", direction, list, detail);
  const show = (number) => {
    state.kernel = number;
    const next = kernelDetail(data.kernels[number], direction === "rows" ? "columns" : "rows");
    detail.replaceWith(next);
    detail = next;
    mark(number);
  };
  if (data.kernels.length) show(state.kernel);
  return { view, show };
}

// Each word must match. `model.py:2` means that very line, and not line 20.
function matches(kernel, query) {
  const words = [kernel.name, kernel.kind, ...kernel.scopes, ...kernel.sources.map(([file]) => file)].join(" ");
  return query.toLowerCase().split(/\s+/).every((word) => {
    const [, file, line] = word.match(/^(.*):(\d*)$/) ?? [];
    const isAt = ([name, number]) => name.toLowerCase().endsWith(file) && (!line || number === Number(line));
    return words.toLowerCase().includes(word) || (file !== undefined && kernel.sources.some(isAt));
  });
}

function kernelsView() {
  const { kernels } = data;
  const columns = ["order", ...data.table.columns];
  const cells = data.table.rows.map((row, at) => [kernels[at].order, ...row]);
  const keys = kernels.map(({ figures }, at) => columns.map((name, n) => (name in figures ? -figures[name] : cells[at][n])));
  const list = table(columns, cells);
  const rows = [...list.tBodies[0].rows];
  const heads = [...list.tHead.rows[0].cells];
  const sortBy = (column) => {
    const order = rows.map((_, at) => at);
    order.sort((a, b) => (keys[a][column] > keys[b][column]) - (keys[a][column] < keys[b][column]));
    order.forEach((at) => list.tBodies[0].append(rows[at]));
    choose(heads, (_, at) => at === column);
  };
  heads.forEach((head, column) => onPick(head, () => sortBy(column)));
  sortBy(columns.findIndex((name) => name === "time" || name === "floor"));

  const filter = fill(html("input", ""), { type: "search", placeholder: "Filter by name, kind, scope or file:line" }, []);
  filter.addEventListener("input", () => {
    rows.forEach((row, at) => (row.hidden = !matches(kernels[at], filter.value)));
  });
  const top = html("div", "rows", html("div", "fixed", filter), html("div", "scroll kernels", list));
  const { view, show } = withDetail("rows", top, (number) => choose(rows, (_, at) => at === number));
  rows.forEach((row, at) => onPick(row, () => show(at)));
  return view;
}

// The fused graph runs down the page in the order of the schedule, so that a large model is long but never wide.

const BOX = { width: 190, height: 48, across: 204, down: 72, lanes: 3, margin: 24 };

function place(nodes) {
  const taken = [];
  const places = [];
  for (const node of nodes) {
    let row = node.inputs.reduce((least, input) => Math.max(least, places[input].row + 1), Math.max(taken.length - 1, 0));
    if (taken[row]?.size === BOX.lanes) row += 1;
    taken[row] ??= new Set();
    const latest = node.inputs.reduce((a, b) => Math.max(a, b), -1);
    const lane = [places[latest]?.lane ?? 1, 1, 0, 2].find((candidate) => !taken[row].has(candidate));
    taken[row].add(lane);
    places.push({ row, lane, x: BOX.margin + lane * BOX.across, y: BOX.margin / 2 + row * BOX.down });
  }
  return { places, height: taken.length * BOX.down };
}

function edgePath(from, to) {
  const [x1, y1, x2, y2] = [from.x + BOX.width / 2, from.y + BOX.height, to.x + BOX.width / 2, to.y];
  if (to.row === from.row + 1) return `M${x1},${y1} C${x1},${y2 - 8} ${x2},${y1} ${x2},${y2 - 8} V${y2}`;
  const gutter = from.x - 3 - (from.row % 3) * 4; // a long edge runs between the lanes, not behind the boxes
  return `M${x1},${y1} v6 H${gutter} V${y2 - 10} H${x2} V${y2}`;
}

function drawGraph(graph, drawn) {
  const { places, height } = place(graph.nodes);
  const cut = (text) => (text.length > 29 ? `${text.slice(0, 28)}…` : text);
  const boxes = graph.nodes.map((node, at) => {
    const kernel = data.kernels[node.kernel];
    const lines = [kernel ? `${kernel.kind}  ${kernel.line}` : `%${node.name}`, node.ops, node.shape];
    const box = svg(
      "g",
      { class: `node ${kernel?.kind ?? ""}`, transform: `translate(${places[at].x},${places[at].y})` },
      svg("title", {}, [`%${node.name}`, ...lines].join("\n")),
      svg("rect", { width: BOX.width, height: BOX.height, rx: 6 }),
      lines.map((text, row) => svg("text", { x: 8, y: 15 + 13 * row, class: row ? "faint" : "" }, cut(text))),
    );
    drawn.push({ element: box, kernels: [node.kernel], picks: kernel ? node.kernel : null });
    return box;
  });
  const edges = graph.nodes.flatMap((node, at) =>
    node.inputs.map((input) => {
      const edge = svg("path", { class: "edge", "marker-end": "url(#arrow)", d: edgePath(places[input], places[at]) });
      drawn.push({ element: edge, kernels: [node.kernel, graph.nodes[input].kernel], picks: null });
      return edge;
    }),
  );
  const width = 2 * BOX.margin + BOX.lanes * BOX.across;
  return [html("h2", "", graph.name), svg("svg", { width, height }, edges, boxes)];
}

function arrowhead() {
  const frame = { viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 8, markerHeight: 8, markerUnits: "userSpaceOnUse" };
  const marker = svg("marker", { id: "arrow", orient: "auto", ...frame }, svg("path", { d: "M0,0 L8,4 L0,8 Z" }));
  return svg("svg", { width: 0, height: 0 }, marker);
}

function graphView() {
  const drawn = [];
  const graphs = data.graphs.filter((graph) => graph.nodes.length).flatMap((graph) => drawGraph(graph, drawn));
  const mark = (number) => {
    const { main } = data.kernels[number];
    drawn.forEach((d) => d.element.classList.toggle("chosen", d.kernels.includes(main)));
  };
  const { view, show } = withDetail("columns", html("div", "scroll fixed", arrowhead(), graphs), mark);
  drawn.filter((d) => d.picks !== null).forEach((d) => onPick(d.element, () => show(d.picks)));
  return view;
}

function passesView() {
  const changed = (pass) => pass.added.length + pass.removed.length + pass.omitted;
  const passes = data.passes.filter(changed);
  const idle = html("p", "hint", `${data.passes.length - passes.length} other passes changed no instruction.`);
  const cells = passes.map((pass) => [pass.name, pass.time, pass.instructions, `${changed(pass)} lines`]);
  const list = table(["pass", "time", "instructions", "change"], cells);
  const rows = [...list.tBodies[0].rows];
  const detail = html("div", "rows wide");
  const show = (at) => {
    const pass = passes[at];
    const counts = Object.entries(pass.opcodes).map(([opcode, n]) => `${n > 0 ? "+" : ""}${n} ${opcode}`);
    const omitted = pass.omitted ? [html("p", "hint fixed", `${pass.omitted} more changed lines are not shown.`)] : [];
    const side = (title, lines, classes) => pane(title, "", html("div", "code", lines.map((l) => html("div", classes, l))));
    detail.replaceChildren(
      html("h2", "fixed", `${pass.name} `, html("small", "", counts.join(", "))),
      side("Before", pass.removed, "removed"),
      side("After", pass.added, "added"),
      ...omitted,
    );
    choose(rows, (_, index) => index === at);
  };
  rows.forEach((row, at) => onPick(row, () => show(at)));
  if (passes.length) show(0);
  return html("div", "columns", html("div", "scroll fixed passes", list, idle), detail);
}

function memoryView() {
  const { steps, buffers, kernels } = data;
  const peak = steps.reduce((best, step, at) => (step.bytes > steps[best].bytes ? at : best), 0);
  const liveAt = (at) => buffers.filter(({ span }) => span[0] <= at && at <= span[1]);
  const changes = new Array(steps.length + 1).fill(0);
  for (const { span, bytes } of buffers.filter((buffer) => !buffer.temporary)) {
    changes[span[0]] += bytes;
    changes[span[1] + 1] -= bytes;
  }
  let running = 0;
  const held = steps.map((_, at) => (running += changes[at]));
  const area = (classes, sizes) => {
    const outline = sizes.map((bytes) => `V${100 - (97 * bytes) / (steps[peak].bytes || 1)} h1`).join(" ");
    return svg("path", { class: classes, d: `M0,100 ${outline} V100 Z` });
  };
  const bands = steps.flatMap(({ inside }, at) =>
    inside.map((_, depth) => svg("rect", { class: "inside", x: at, y: 97 - 4 * depth, width: 1, height: 3 })),
  );
  const cursor = svg("line", { y1: 0, y2: 100 });
  const frame = { class: "timeline", viewBox: `0 0 ${steps.length} 100`, preserveAspectRatio: "none" };
  const chart = svg("svg", frame, area("all", steps.map((step) => step.bytes)), area("held", held), ...bands, cursor);
  const detail = html("div", "rows live");
  const show = (at) => {
    fill(cursor, { x1: at + 0.5, x2: at + 0.5 }, []);
    const live = liveAt(at);
    const kernel = kernels[steps[at].kernel];
    const step = `%${steps[at].name}${kernel ? `, ${kernel.kind} ${kernel.line}` : ""}`;
    const where = [step, ...steps[at].inside.toReversed()].join(", in the ");
    const shown = live.length > LIVE_ROWS ? `; the largest ${LIVE_ROWS} of ${live.length} values` : "";
    const title = [`${steps[at].size} live${at === peak ? " at the peak" : ""} `, html("small", "", where + shown)];
    const rows = live.slice(0, LIVE_ROWS).map((buffer) => buffer.cells);
    detail.replaceChildren(pane(title, "", table(["bytes", "shape", "value", "source"], rows)));
  };
  chart.addEventListener("click", (event) => {
    const { left, width } = chart.getBoundingClientRect();
    show(Math.min(Math.floor(((event.clientX - left) / width) * steps.length), steps.length - 1));
  });
  show(peak);
  const legend =
    `Live memory over the schedule, from 0 to ${steps[peak].size}. ` +
    "Blue is temporaries; grey is arguments, results and constants; a yellow bar marks one trip of a loop, or a branch. " +
    "Click a moment to list its values.";
  return html("div", "rows", html("div", "fixed", html("p", "hint", legend), chart), detail);
}

function findingsView() {
  const sections = data.findings.flatMap(({ title, columns, rows }) => [html("h2", "", title), table(columns, rows)]);
  return html("div", "scroll findings", sections);
}

function start() {
  const views = data.steps.length ? { Kernels: kernelsView, Graph: graphView, Passes: passesView, Memory: memoryView } : {};
  views.Findings = findingsView;
  let current = Object.keys(views)[0];
  const open = (name) => {
    current = name;
    choose(buttons, (button) => button.textContent === name);
    document.getElementById("view").replaceChildren(views[name]());
    document.querySelector(".node.chosen, .kernels tr.chosen")?.scrollIntoView({ block: "center" });
  };
  const buttons = Object.keys(views).map((name) => html("button", "", name));
  buttons.forEach((button) => button.addEventListener("click", () => open(button.textContent)));
  document.getElementById("tabs").append(...buttons);

  document.title = `${data.title}: hlo-jit report`;
  document.getElementById("title").append(data.title);
  document.getElementById("headline").append(data.headline);
  open(current);
}

start();
