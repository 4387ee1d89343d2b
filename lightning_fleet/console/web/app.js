// Draws /snapshot once a second. Other machines choose their names, so text only ever becomes text nodes.

const COLOURS = ["#3b7dd8", "#e08a2e", "#3a9d6b", "#b45bc9", "#d1495b", "#2aa5b5", "#8d7b3a", "#7a8594"];
const HEAT = ["nominal", "moderate", "heavy", "severe", "critical"];
const PLOT = { left: 44, right: 388, top: 10, bottom: 216 };
const MOST_LABELLED_LINKS = 10;
const colours = new Map();

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS(document.querySelector("svg").namespaceURI, tag), attributes, children);
const fill = (id, children) => document.getElementById(id).replaceChildren(...children);
const percent = (part) => (part === null ? "" : `${Math.round(100 * part)}%`);
const note = (text) => [svg("text", { x: 200, y: 120, class: "label" }, text)];

function colourOf(name) {
  if (!colours.has(name)) colours.set(name, COLOURS[colours.size % COLOURS.length]);
  return colours.get(name);
}

function topology({ machines, links }) {
  if (!machines.length) return note("Nobody has joined yet");
  const places = new Map(
    machines.map(({ name }, index) => {
      const angle = (2 * Math.PI * index) / machines.length - Math.PI / 2;
      return [name, [200 + 150 * Math.cos(angle), 122 + 86 * Math.sin(angle)]];
    }),
  );
  const ends = (link) => link.ends.flatMap((name) => places.get(name));
  const lines = links.map((link) => {
    const [x1, y1, x2, y2] = ends(link);
    return svg("line", { x1, y1, x2, y2, class: `link ${{ wifi: "wifi", thunderbolt: "thunderbolt" }[link.kind] ?? ""}` });
  });
  const labels = links.length > MOST_LABELLED_LINKS ? [] : links.map((link) => {
    const [x1, y1, x2, y2] = ends(link);
    const text = [link.kind, link.mbit && `${Math.round(link.mbit).toLocaleString()} Mbit/s`].filter(Boolean).join(", ");
    return svg("text", { x: 0.58 * x1 + 0.42 * x2, y: 0.58 * y1 + 0.42 * y2 + 4, class: "label" }, text);
  });
  const nodes = machines.flatMap(({ name, share }) => {
    const [cx, cy] = places.get(name);
    const r = 7 + 14 * Math.sqrt(share ?? 0);
    return [
      svg("circle", { cx, cy, r, fill: colourOf(name) }),
      svg("text", { x: cx, y: cy < 100 ? cy - r - 5 : cy + r + 13 }, name.slice(0, 18)),
    ];
  });
  return [...lines, ...labels, ...nodes];
}

function chart(history, low, high, format) {
  const [first, last] = [history[0].step, history.at(-1).step];
  const x = (step) => PLOT.left + ((step - first) / (last - first || 1)) * (PLOT.right - PLOT.left);
  const y = (value) => PLOT.bottom - ((value - low) / (high - low || 1)) * (PLOT.bottom - PLOT.top);
  const axes = [low, (low + high) / 2, high].flatMap((value) => [
    svg("line", { x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) }),
    svg("text", { x: PLOT.left - 6, y: y(value) + 4, class: "label left" }, format(value)),
  ]);
  axes.push(svg("text", { x: PLOT.left + 14, y: 233, class: "label" }, `step ${first}`));
  axes.push(svg("text", { x: PLOT.right, y: 233, class: "label left" }, String(last)));
  return { axes, at: (step, value) => `${x(step)},${y(value)}` };
}

function loss(history) {
  const points = history.filter((point) => point.loss !== null);
  if (points.length < 2) return note("No loss yet");
  const values = points.map((point) => point.loss);
  const { axes, at } = chart(points, Math.min(...values), Math.max(...values), (value) => value.toPrecision(3));
  return [...axes, svg("polyline", { points: points.map((point) => at(point.step, point.loss)).join(" ") })];
}

function shares(history) {
  if (history.length < 2) return note("No steps yet");
  const { axes, at } = chart(history, 0, 1, percent);
  const rows = history.map((point) => new Map(Object.entries(point.shares)));
  const edge = (levels) => levels.map((level, index) => at(history[index].step, level));
  let floor = history.map(() => 0);
  const bands = [...new Set(rows.flatMap((row) => [...row.keys()]))].sort().map((name) => {
    const top = floor.map((level, index) => level + (rows[index].get(name) ?? 0));
    const points = [...edge(top), ...edge(floor).reverse()].join(" ");
    floor = top;
    return svg("polygon", { points, fill: colourOf(name), opacity: 0.85 }, svg("title", {}, name));
  });
  return [...axes, ...bands];
}

function timeBar({ name, compute_seconds: compute, wait_seconds: wait }, longest) {
  if (compute === null) return [];
  const [busy, idle] = [compute, wait].map((seconds) => (200 * seconds) / (longest || 1));
  return [
    svg("svg", { width: 200, height: 12 },
      svg("rect", { width: busy, height: 12, fill: colourOf(name) }),
      svg("rect", { x: busy, width: idle, height: 12, class: "waiting" })),
    `${compute.toFixed(2)} s + ${wait.toFixed(2)} s`,
  ];
}

function machineRows({ machines, job }) {
  const longest = Math.max(...machines.map((machine) => machine.compute_seconds + machine.wait_seconds));
  return machines.map((machine) => {
    const { chip, system, gpu_cores: cores, memory_bytes: memory } = machine.hardware;
    const hardware = [chip ?? system, cores && `${cores} GPU cores`, memory && `${Math.round(memory / 2 ** 30)} GB`];
    const dot = svg("svg", { width: 10, height: 10 }, svg("circle", { cx: 5, cy: 5, r: 5, fill: colourOf(machine.name) }));
    const straggler = job?.straggler === machine.name ? [html("span", { class: "warning" }, " straggler")] : [];
    const cells = [
      [dot, machine.name], [machine.role], [hardware.filter(Boolean).join(", ")],
      [HEAT[machine.condition.thermal_level] ?? "unknown"], [percent(machine.health)], [percent(machine.share)],
      [...timeBar(machine, longest), ...straggler],
    ];
    return html("tr", {}, ...cells.map((cell) => html("td", {}, ...cell)));
  });
}

function modelRow({ name, state, kind, parts, tokens_per_second: rate, running, waiting }) {
  const placement = [kind ?? "", ...parts.map(([machine, held]) => html("div", {}, `${machine}: ${held}`))];
  const cells = [[name], [state], placement, [rate.toFixed(1)], [running], [waiting]];
  return html("tr", {}, ...cells.map((cell) => html("td", {}, ...cell)));
}

function headline({ machines, job, models }) {
  const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
  if (!job) return `${count(machines.length, "machine")}, ${models.length ? count(models.length, "model") : "no job"}`;
  const step = `Step ${job.step.toLocaleString()}${job.steps ? ` of ${job.steps.toLocaleString()}` : ""}`;
  return [step, job.loss !== null && `loss ${job.loss.toPrecision(4)}`, job.plan].filter(Boolean).join(" · ");
}

function draw(snapshot) {
  const { job, models } = snapshot;
  for (const part of document.querySelectorAll(".serving")) part.hidden = !models.length;
  for (const part of document.querySelectorAll(".training")) part.hidden = !job && models.length > 0;
  fill("models", models.map(modelRow));
  fill("headline", [headline(snapshot)]);
  Object.assign(document.getElementById("progress"), { hidden: !job?.steps, max: job?.steps || 1, value: job?.step ?? 0 });
  fill("warnings", snapshot.warnings.map((text) => html("li", {}, text)));
  fill("machines", machineRows(snapshot));
  fill("topology", topology(snapshot));
  fill("loss", loss(job?.history ?? []));
  fill("shares", shares(job?.history ?? []));
  fill("events", (job?.events ?? []).toReversed().map(({ time, is_warning, text }) =>
    html("li", is_warning ? { class: "warning" } : {}, html("time", {}, new Date(1000 * time).toLocaleTimeString()), text)));
}

async function poll() {
  const snapshot = await fetch("snapshot").then((response) => response.json()).catch(() => null);
  setTimeout(poll, 1000);
  if (snapshot) draw(snapshot);
  else fill("headline", ["macfleet status --web has stopped. This is the last that it showed."]);
}

poll();
