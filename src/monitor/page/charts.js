// charts.js: making elements, writing numbers, and drawing line charts. Texts only ever become text nodes.
"use strict";

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const empty = text => html("p", {class: "empty"}, text);

const whole = value => Math.round(value).toLocaleString("en-US");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function figure(value, digits = 4) {
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e7)) return Number(value.toPrecision(digits - 1)).toExponential();
  return size >= 10 ** digits ? whole(value) : String(Number(value.toPrecision(digits)));
}

function scaled(value, base, units, digits) {
  let power = 0;
  while (Math.abs(value) >= 999.5 && power < units.length - 1) value /= base, power++;
  return figure(value, digits) + units[power];
}
const short = (value, digits = 3) => scaled(value, 1000, ["", "k", "M", "G", "T"], digits);
const bytes = value => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"], 3);

function duration(seconds) {
  if (seconds && seconds < 0.9995e-3) return `${Math.round(seconds * 1e6)} µs`;
  if (seconds && seconds < 0.9995) return `${figure(seconds * 1e3, seconds < 0.1 ? 2 : 3)} ms`;
  if (seconds < 59.5) return `${figure(seconds, 2)} s`;
  const [large, small, unit, parts] = seconds < 3599.5 ? ["min", "s", 1, 60]
    : seconds < 86370                                  ? ["h", "min", 60, 60]
                                                       : ["d", "h", 3600, 24];
  const count = Math.round(seconds / unit), rest = count % parts;
  return `${Math.floor(count / parts)} ${large}${rest ? ` ${rest} ${small}` : ""}`;
}

const CLOCK_STEPS = [15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];

// A round step that cuts `span` into at most `count` parts.
function roundStep(span, count, clock) {
  const least = span / count, unit = clock && least > 86400 ? 86400 : 1;
  if (clock && least > 10 && least <= 86400) return CLOCK_STEPS.find(step => step >= least);
  const power = unit * 10 ** Math.floor(Math.log10(least / unit));
  return [1, 2, 5, 10].map(factor => factor * power).find(step => step >= least * 0.999);
}

function multiples(step, low, high) {
  const first = Math.ceil(low / step - 1e-9), count = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({length: count}, (_, i) => Number(((first + i) * step).toPrecision(12)));
}

// Gives the ticks, and where a value lies between the axis's ends, from 0 to 1.
function verticalAxis(low, high, log, count) {
  if (high - low <= Math.abs(high) * 1e-5) {
    const margin = Math.abs(high) / 10 || 1;
    [low, high] = [high ? low - margin : 0, high + margin];
  }
  if (!log) {
    const step = roundStep(high - low, count);
    [low, high] = [Math.floor(low / step) * step, Math.ceil(high / step) * step];
    return {ticks: multiples(step, low, high), share: value => (value - low) / (high - low)};
  }
  const from = Math.log10(low) - 0.02, span = Math.log10(high) + 0.02 - from;
  const powers = multiples(Math.ceil(span / 6), Math.floor(from), from + span);
  const ticks = span < 0.9
    ? multiples(roundStep(high - low, count + 1), low, high)
    : powers.flatMap(power => (span < 2.3 ? [1, 2, 5] : [1]).map(factor => factor * 10 ** power));
  const share = value => (Math.log10(Math.max(value, Number.MIN_VALUE)) - from) / span;
  return {ticks: ticks.filter(tick => share(tick) >= 0 && share(tick) <= 1), share};
}

const LANE_PIXELS = 19;

// Draws into `box`. A chart has:
//   series  [{tone, points: [[x, y, low?, high?]], label?, area?, dots?}]
//   x       {from, to, format, clock?, whole?}
//   y       {format, log?, zero?}
//   flags   [{x, tone, label}], lines across it
//   lanes   [{label, marks: [{x, tone, text}]}], rows of marks below it
//   tip     (point, x) => lines of text
function drawChart(box, {title, height, series, x, y, flags = [], lanes = [], tip}) {
  const values = series.flatMap(line => line.points.map(point => point[1]));
  const least = Math.min(...values), most = Math.max(...values), spread = most - least;
  // A band widens the axis only so far: one wild batch must not flatten the curve.
  const bands = series.flatMap(line => line.points.flatMap(point => point.slice(2, 4)));
  const low = y.zero ? 0 : Math.max(Math.min(least, ...bands), y.log ? least / 1.5 : least - spread / 6);
  const high = Math.min(Math.max(most, ...bands), most + spread / 6);
  const axis = verticalAxis(low, high, y.log, lanes.length ? 4 : 6);
  const labels = [...axis.ticks.map(tick => y.format(tick)), ...lanes.map(lane => lane.label)];
  const width = box.clientWidth, left = 14 + 5.8 * Math.max(...labels.map(label => label.length));
  const right = width - 8, top = 8, floor = height - 22;
  const bottom = floor - (lanes.length && lanes.length * LANE_PIXELS + 10);
  const across = value => left + (right - left) * (value - x.from) / (x.to - x.from);
  const down = value => bottom - (bottom - top) * Math.min(Math.max(axis.share(value), 0), 1);
  const trace = (points, field) =>
    points.map(point => `${across(point[0]).toFixed(1)},${down(point[field]).toFixed(1)}`).join(" ");
  const rule = (at, label) => [svg("line", {class: "rule", x1: left, x2: right, y1: at, y2: at}),
    svg("text", {x: left - 8, y: at + 4, "text-anchor": "end"}, label)];
  const upright = (kind, at) => svg("line", {class: kind, x1: at, x2: at, y1: top, y2: floor});

  const picture = svg("svg", {width, height, role: "img", "aria-label": title});
  for (const tick of axis.ticks) picture.append(...rule(down(tick), y.format(tick)));
  const step = roundStep(x.to - x.from, Math.max((right - left) / (x.clock ? 72 : 56), 2), x.clock);
  for (const tick of multiples(x.whole ? Math.max(step, 1) : step, x.from, x.to)) {
    const anchor = across(tick) > right - 16 && x.format(tick).length > 3 ? "end" : "middle";
    picture.append(svg("text", {x: across(tick), y: height - 4, "text-anchor": anchor}, x.format(tick)));
  }
  for (const flag of flags) picture.append(upright(`flag ${flag.tone}`, across(flag.x)));
  for (const {tone, points, area, dots} of series.filter(line => line.points.length)) {
    const edge = area ? `${across(points.at(-1)[0])},${bottom} ${across(points[0][0])},${bottom}`
                      : points[0].length > 2 && trace([...points].reverse(), 2);
    picture.append(svg("g", {class: tone},
      edge && svg("polygon", {class: "band", points: `${trace(points, area ? 1 : 3)} ${edge}`}),
      svg("polyline", {class: "curve", points: trace(points, 1)}),
      (dots && points.length <= 24 ? points : points.slice(-1))
        .map(point => svg("circle", {class: "point", cx: across(point[0]), cy: down(point[1]), r: 3.8}))));
  }
  lanes.forEach((lane, i) => {
    const at = bottom + 10 + (i + 0.5) * LANE_PIXELS;
    picture.append(...rule(at, lane.label),
      ...lane.marks.map(
        mark =>
          svg("circle", {class: `point ${mark.tone}`, cx: across(mark.x), cy: at, r: lane.small ? 3 : 4.8})));
  });

  const cursor = upright("cursor", 0), note = html("div", {class: "tip"});
  const named = [...series.filter(line => line.label && line.points.length), ...flags.slice(0, 1)];
  picture.append(cursor);
  box.replaceChildren(picture, note,
    html("div", {class: "legend"}, named.map(line => html("span", {class: `dot ${line.tone}`}, line.label))));

  const point = pointer => {
    box.pointer = pointer;  // so that the next drawing keeps it
    cursor.style.display = note.style.display = pointer === undefined ? "none" : "";
    if (pointer === undefined) return;
    const distance = at => Math.abs(across(at) - pointer);
    const nearest =
      series.flatMap(line => line.points).reduce((a, b) => distance(b[0]) < distance(a[0]) ? b : a);
    const marks = lanes.flatMap(lane => lane.marks.filter(mark => distance(mark.x) < 6).slice(0, 2));
    note.replaceChildren(...tip(nearest).filter(Boolean).map(text => html("p", {}, text)),
      ...marks.map(mark => html("p", {class: `dot ${mark.tone}`}, mark.text)));
    const at = across(nearest[0]);
    fill(cursor, {x1: at, x2: at}, []);
    note.style.left =
      `${Math.max(at + 12 + note.offsetWidth > width ? at - 12 - note.offsetWidth : at + 12, 0)}px`;
  };
  picture.onpointermove = picture.onpointerdown = event =>
    point(event.clientX - box.getBoundingClientRect().left);
  box.onpointerleave = () => point(undefined);
  point(box.pointer);
}
