// page.js: shows a job. A report has its data in the page; the live page asks for page.json every second.

const byId = id => document.getElementById(id);
const embedded = byId("data");
const view = {
  scale: null,
  figure: null,
  filter: "notable",
  offline: ""
};
let data = null;

const KINDS = {
  lost: ["failures", "red"],
  evicted: ["failures", "red"],
  recovered: ["recoveries", "green"],
  joined: ["joins, resizes", "violet"],
  drained: ["joins, resizes", "violet"],
  resized: ["joins, resizes", "violet"],
  checkpoint: ["checkpoints", "grey"],
};
const laneOf = event => KINDS[event.kind]?.[0];
const toneOf = event => KINDS[event.kind]?.[1] ?? "amber";
const ROLE_TONES = {
  master: "violet",
  standby: "grey",
  pserver: "teal",
  worker: "blue"
};
const STATE_TONES = {
  running: "green",
  done: "blue",
  failed: "red",
  stopped: "grey",
  offline: "grey"
};
const PARTS = [
  ["pull", "teal", "weights from servers"],
  ["compute", "blue", "gradients"],
  ["push", "violet", "gradients to servers"],
  ["rest", "grey", "waiting, committing"],
];
const MOST_FLAGS = 24, MOST_EVENTS_LISTED = 200;

const capital = text => text.charAt(0).toUpperCase() + text.slice(1);
const isNumber = value => typeof value === "number";
const isOver = status => ["done", "failed", "stopped"].includes(status.state);

function clock(time) {
  const date = new Date(time * 1000), today = date.toDateString() === new Date().toDateString();
  const day = today ? "" : `${date.toLocaleDateString("en-US", {month: "short", day: "numeric"})} `;
  return day + date.toLocaleTimeString("en-GB");
}

// Only if it differs, so that a reader's selection and focus stay.
function show(id, ...children) {
  const box = byId(id), fresh = fill(box.cloneNode(false), {}, children);
  if (!fresh.isEqualNode(box)) box.replaceChildren(...fresh.childNodes);
}

function showTabs(id, key, names, chosen) {
  show(id, names.length > 1 && names.map(name => html("button", {"aria-pressed": name === chosen}, name)));
  byId(id).onclick = event => {
    if (!event.target.matches("button")) return;
    view[key] = event.target.textContent;
    render();
  };
}

const bar = (...parts) => html("span", {class: "bar"},
  parts.map(([share, tone]) => html("i", {class: tone, style: `width: ${100 * Math.min(share, 1)}%`})));

function showHeader({job, status}) {
  const settings = job.settings, stalled = status.stalled_seconds && status.state === "running";
  const state = view.offline ? "offline" : stalled ? "stalled" : status.state;
  const percent = status.total_steps ? `${Math.floor(100 * status.step / status.total_steps)}% · ` : "";
  document.title = `${state === "running" ? percent : `${capital(state)} · `}${job.name} · Kilter`;
  show("name", job.name);
  show("about", settings && [
    settings.texts["--model"], counted(settings.records, "record"),
    `batches of ${whole(settings.batch_size)}`, settings.async && "async"
  ].filter(Boolean).join(" · "));
  show("state", capital(state));
  Object.assign(byId("state"), {hidden: false, className: STATE_TONES[state] ?? "amber"});
}

function showNotices({status = {}, history_error}) {
  const notice = (tone, title, text) =>
    html("div", {class: `notice ${tone}`}, html("h2", {}, title), text && html("p", {}, text));
  const who = status.step ? `Step ${whole(status.step + 1)}` : "The job";
  const waiting = !view.offline && status.waiting_for;
  show("notices",
    view.offline &&
      notice("grey", view.offline, "If the job has ended, kilter report DIR writes this page as a file."),
    waiting && status.stalled_seconds
      ? notice("amber", `${who} has waited ${duration(status.stalled_seconds)} for ${waiting}`,
          `${capital(status.advice)}.`)
      : waiting && (!status.step || status.state !== "running") &&
        notice("blue", `Waiting for ${waiting}`, status.advice && `${capital(status.advice)}.`),
    status.stopped_early && status.best_step &&
      notice("blue", `Stopped early, at step ${whole(status.step)}`,
        `The job's model is that of step ${whole(status.best_step)}, which had the best ${status.monitor}.`),
    status.error && notice("red", "The job has failed", status.error),
    status.checkpoint_error && notice("red", "Checkpoints are failing", status.checkpoint_error),
    status.builds?.length > 1 &&
      notice("amber", "Workers of different builds took part",
        `The model's last bits may vary: ${status.builds.join("; ")}`),
    history_error && notice("amber", "There are no curves", history_error));
}

// The status's estimate follows every swing of the speed. This one goes by the last fifth of the run.
function secondsLeft(status, rows) {
  const last = rows.at(-1), from = rows.findLast(row => row[1] <= 0.8 * last[1]);
  if (!isNumber(status.seconds_left) || !from || status.samples < from[2]) return status.seconds_left;
  return (status.total_steps / status.step - 1) * status.samples * (last[1] - from[1]) / (last[2] - from[2]);
}

function showTiles({status, history, time}) {
  const tile = (title, value, note, extra) => html("div", {class: "card tile"}, html("h2", {}, title),
    html("div", {class: "figure"}, html("b", {}, value || "–"), extra), html("small", {}, note));
  const share = status.total_steps ? status.step / status.total_steps : 0, over = isOver(status);
  const first = history.loss[0]?.[4], last = status.recoveries?.at(-1),
        left = secondsLeft(status, history.speed);
  const mean = status.train_seconds ? status.samples / status.train_seconds : 0;
  const speed = over ? mean : status.stalled_seconds ? 0 : status.samples_per_second;
  const replayed =
    last?.steps_replayed ? `${counted(last.steps_replayed, "step")} replayed` : "no step replayed";
  show("tiles",
    tile("Progress", `${Math.floor(100 * share)}%`,
      status.total_steps ? `step ${whole(status.step)} of ${whole(status.total_steps)} · epoch ${
                             status.epoch} of ${status.epochs}`
                         : "no step yet",
      bar([share, "blue"])),
    tile("Loss", isNumber(status.loss) && figure(status.loss),
      isNumber(first) && `${figure(first)} at the start`),
    tile("Speed", status.step && isNumber(speed) && short(speed), `samples a second${over ? ", mean" : ""}`),
    over ? tile("Trained for", status.train_seconds && duration(status.train_seconds),
             status.samples && `${short(status.samples)} samples`)
         : tile("Time left", isNumber(left) && duration(Math.ceil(left)),
             isNumber(left) && `until about ${clock(time + left).slice(0, -3)}`),
    last ? tile("Last failure cost", duration(last.stall_seconds), `a ${last.role}; ${replayed}`)
         : tile("Failures", whole((history.totals.lost ?? 0) + (history.totals.evicted ?? 0)),
             status.checkpoint_step ? `checkpoint at step ${whole(status.checkpoint_step)}`
                                    : "no checkpoint yet"));
}

// Joins the history's buckets, until each has a few pixels.
function coarser(buckets, most) {
  const each = Math.ceil(buckets.length / most), joined = [];
  for (let at = 0; at < buckets.length; at += each) {
    const group = buckets.slice(at, at + each), count = group.reduce((sum, row) => sum + row[1], 0);
    joined.push([
      group.at(-1)[0], group.reduce((sum, row) => sum + row[1] * row[2], 0) / count,
      Math.min(...group.map(row => row[3])), Math.max(...group.map(row => row[4])), count
    ]);
  }
  return joined;
}

function showLoss({status, history}) {
  const box = byId("loss"), points = coarser(history.loss, box.clientWidth / 4);
  if (!points.length) return show("loss", empty("No step has been recorded yet."));
  const means = points.map(point => point[1]), least = Math.min(...means);
  const scale = least <= 0 ? "linear" : view.scale ?? (Math.max(...means) > 4 * least ? "log" : "linear");
  showTabs("scales", "scale", least > 0 ? ["linear", "log"] : [], scale);
  const failures = history.events.filter(event => laneOf(event) === "failures");
  // The history may also be ahead of the status just because it was read later.
  const ahead = points.findIndex(point => point[0] > status.step);
  const undone =
    ahead >= 0 && history.events.some(event => event.step > status.step && event.kind !== "checkpoint");
  drawChart(box, {
    title: "Training loss by step",
    height: 232,
    series: [
      {tone: "grey", points: undone ? points.slice(Math.max(ahead - 1, 0)) : [], label: "to be replayed"}, {
        tone: "blue",
        points: undone ? points.slice(0, ahead) : points,
        label: points[0][4] > 1 ? `mean and range of every ${whole(points[0][4])} steps` : "each step"
      }
    ],
    x: {from: 0, to: points.at(-1)[0], format: step => short(step, 4), whole: true},
    y: {format: figure, log: scale === "log"},
    flags: failures.length <= MOST_FLAGS
      ? failures.map(event => ({x: Math.min(event.step, points.at(-1)[0]), tone: "red", label: "failure"}))
      : [],
    tip: ([step, mean, low, high, count]) => [`Step ${whole(step)}`, `loss ${figure(mean)}`,
      count > 1 && `${figure(low)} to ${figure(high)}, in ${counted(count, "step")}`],
  });
}

function showEpochs({status, history: {epochs}}) {
  byId("epochs-card").hidden = !epochs.length;
  byId("loss-card").classList.toggle("whole", !epochs.length);
  if (!epochs.length) return;
  const unit = epochs[0].period ? "step" : "epoch", best = status[`best_${unit}`];
  byId("epochs-note").textContent = `by ${unit}${best ? ` · best at ${whole(best)}` : ""}`;
  const sets = epochs.map(
    epoch => ({train: {loss: epoch.loss, ...epoch.train}, valid: epoch.valid ?? {}, test: epoch.test ?? {}}));
  const names =
    [...new Set(["valid", "test", "train"].flatMap(set => sets.flatMap(figures => Object.keys(figures[set]))))];
  const name = [view.figure, status.monitor].find(wanted => names.includes(wanted)) ?? names[0];
  showTabs("figures", "figure", names, name);
  const series =
    [["train", "blue"], ["valid", "violet"], ["test", "teal"]]
      .map(([set, tone]) => {
        const points =
          epochs.map((epoch, i) => [epoch[unit], sets[i][set][name]]).filter(point => isNumber(point[1]));
        return {
          set,
          tone,
          points,
          dots: true,
          label: points.length && `${set} ${name} ${figure(points.at(-1)[1])}`
        };
      })
      .filter(line => line.points.length);
  if (!series.length) return show("epochs", empty(`No ${unit} has a finite ${name}.`));
  drawChart(byId("epochs"), {
    title: `${name} by ${unit}`,
    height: 232,
    series,
    x: {from: epochs.length > 1 ? epochs[0][unit] : 0, to: epochs.at(-1)[unit], format: whole, whole: true},
    y: {format: value => figure(value, 6)},
    flags: best <= epochs.at(-1)[unit] ? [{x: best, tone: "green", label: "best"}] : [],
    tip: ([at]) => [`${capital(unit)} ${at}`,
      ...series.flatMap(line => line.points.filter(point => point[0] === at)
                                  .map(point => `${line.set} ${name} ${figure(point[1], 6)}`))],
  });
}

// The axis leaves out the time between a stop and a resume, so an event is placed from the row before it.
function trainingTime(rows, time) {
  const next = rows.findIndex(row => row[0] > time), before = rows[(next < 0 ? rows.length : next) - 1];
  if (!before) return rows[0][1] - (rows[0][0] - time);
  return Math.min(before[1] + time - before[0], next < 0 ? Infinity : rows[next][1]);
}

// Joins short spans up to about `grain` seconds. A long one, such as a stall, is drawn flat.
function speedPoints(rows, grain) {
  const points = [];
  let from = 0, before = 0;
  rows.forEach(([, to, samples, workers], i) => {
    if (to - from < grain && rows[i + 1]?.[1] - to < 2 * grain) return;
    const places = to - from > 3 * grain ? [from + grain / 2, to - grain / 2] : [(from + to) / 2];
    for (const at of [...from ? [] : [0], ...places, ...rows[i + 1] ? [] : [to]]) {
      points.push(Object.assign([at, (samples - before) / (to - from)], {workers}));
    }
    [from, before] = [to, samples];
  });
  return points;
}

function showSpeed({status, history: {speed: rows, events}}) {
  const box = byId("speed");
  if (!rows.length) return show("speed", empty("No step has been recorded yet."));
  const points = speedPoints(rows, 7 * rows.at(-1)[1] / box.clientWidth);
  const end = rows.at(-1)[1] + (status.stalled_seconds ?? 0);
  if (status.stalled_seconds) points.push([rows.at(-1)[1], 0], [end, 0]);
  const marks =
    events
      .map(event => (
             {x: trainingTime(rows, event.time), tone: toneOf(event), text: event.text, lane: laneOf(event)}))
      .filter(mark => mark.x > 0)
      .map(mark => ({...mark, x: Math.min(mark.x, end)}));
  drawChart(box, {
    title: "Samples a second, and events, by training time",
    height: 232,
    series: [{tone: "teal", points, area: true}],
    x: {from: 0, to: end, format: duration, clock: true},
    y: {format: short, zero: true},
    lanes: ["failures", "recoveries", "joins, resizes", "checkpoints"].map(
      label => ({label, small: label === "checkpoints", marks: marks.filter(mark => mark.lane === label)})),
    tip: ({0: seconds, 1: speed, workers}) => [`After ${duration(seconds)}`,
      `${short(speed)} samples a second`, workers && counted(workers, "worker")],
  });
}

function showTimes({status: {times = {}}}) {
  const parts =
    PARTS.map(([name, tone, note]) => ({name, tone, note, seconds: Math.max(times[name] ?? 0, 0)}));
  const total = parts.reduce((sum, part) => sum + part.seconds, 0);
  if (!total) return show("times", empty("No step has been timed yet."));
  show("times", html("b", {}, duration(total)), html("small", {}, " a step, lately"),
    bar(...parts.map(part => [part.seconds / total, part.tone])),
    html("ol", {},
      parts.map(
        ({name, tone, note, seconds}) =>
          html("li", {}, html("span", {class: `dot ${tone}`}, capital(name), html("small", {}, note)),
            html("b", {}, duration(seconds)), html("small", {}, `${Math.round(100 * seconds / total)}%`)))));
}

function showProcesses({status: {processes = [], workers = []}}) {
  const row = (tag, cells) =>
    html("tr", {}, cells.map((cell, i) => html(tag, i === 1 ? {class: "host"} : {}, cell)));
  // Where each process has a host to itself, as in pods, their pids may all be the same.
  const byHost = processes.length > 1 && new Set(processes.map(({host}) => host)).size === processes.length;
  const roles = [...new Set(processes.map(process => process.role))];
  show("census",
    roles.map(role => counted(processes.filter(process => process.role === role).length, role)).join(" · "));
  if (!processes.length) {
    return show("processes",
      empty(`None is running.${
        workers.length ? ` The last run had ${counted(workers.length, "worker")}, which committed ${
                           counted(workers.reduce((sum, worker) => sum + worker.slots, 0), "slot")}.`
                       : ""}`));
  }
  show("processes",
    html("table", {}, html("thead", {}, row("th", ["Process", byHost ? "PID" : "Host", "CPU", "Memory", "Work"])),
      html("tbody", {},
        processes.map(
          ({role, pid, host, cpu, memory_bytes, slots, partitions, leaving, too_slow}) => row("td", [
            html("span", {class: `dot ${ROLE_TONES[role] ?? "grey"}`}, role,
              html("small", {}, byHost ? host : String(pid))),
            byHost ? String(pid) : html("span", {title: host}, host),
            isNumber(cpu) &&
              html("span", {class: "load"}, bar([cpu, ROLE_TONES[role] ?? "grey"]),
                html("span", {}, `${Math.round(100 * cpu)}%`)),
            memory_bytes && bytes(memory_bytes),
            leaving             ? "leaving"
              : too_slow        ? "too slow"
              : isNumber(slots) ? `${short(slots)} slots`
                                : isNumber(partitions) && counted(partitions, "partition")
          ])))));
}

function showEvents({history: {events}}) {
  const notable = events.filter(event => event.kind !== "checkpoint");
  const listed = (view.filter === "all" ? events : notable).slice(-MOST_EVENTS_LISTED).reverse();
  showTabs("filters", "filter", notable.length < events.length ? ["notable", "all"] : [], view.filter);
  show("events",
    !listed.length
      ? empty("Nothing has happened yet.")
      : html("ol", {},
          listed.map(event => html("li", {"data-kind": event.kind}, html("time", {}, clock(event.time)),
                       html("p", {class: `dot ${toneOf(event)}`}, event.text),
                       html("small", {}, `step ${whole(event.step)}`)))));
}

function showSettings({job: {settings}, status}) {
  byId("settings-card").hidden = !settings;
  if (!settings) return;
  const size = [
    settings.dense_bytes && bytes(settings.dense_bytes), settings.tables && counted(settings.tables, "table")
  ];
  const texts = Object.entries(settings.texts).map(([name,
    text]) => [name.replace(/^--/, ""), /^\d\.\d{7,}(e-\d+)?$/.test(text) ? figure(Number(text)) : text]);
  const all = new Map([
    ["label", settings.label], ["weights", size.filter(Boolean).join(" and ")],
    ["slots", String(settings.slots)],
    ["replicas", !isOver(status) && status.replicas && String(status.replicas)], ...texts,
    ["columns", settings.columns?.join(", ")]
  ]);
  show("settings",
    [...all].map(([name, text]) => text && html("div", {}, html("dt", {}, name), html("dd", {}, text))));
}

// Draws points of two rates beside the diagonal.
function drawRates(id, {title, points, label, diagonal, dots, tip}) {
  const to = Math.max(...points.flat()) || 1;
  drawChart(byId(id), {
    title,
    height: 232,
    series: [{tone: "teal", points, label, dots}, {tone: "grey", points: [[0, 0], [to, to]], label: diagonal}],
    x: {from: 0, to, format: figure},
    y: {format: figure, zero: true},
    tip,
  });
}

function showCurves({job: {curves}}) {
  const shown = curves?.roc?.length > 0;
  byId("roc-card").hidden = byId("calibration-card").hidden = !shown;
  if (!shown) return;
  drawRates("roc", {
    title: "ROC curve",
    points: curves.roc,
    label: `AUC ${figure(curves.auc)}`,
    diagonal: "chance",
    tip: ([x, y]) => [`${figure(100 * y, 3)}% of the positives`, `${figure(100 * x, 3)}% of the negatives`],
  });
  drawRates("calibration", {
    title: "Calibration curve",
    points: curves.calibration.bins.map(bin => [bin.predicted, bin.observed]),
    label: `off by ${figure(curves.calibration.error, 2)} on average`,
    diagonal: "perfect",
    dots: true,
    tip: ([x, y]) => [`predicted ${figure(x, 3)}`, `observed ${figure(y, 3)}`],
  });
}

function render() {
  showNotices(data ?? {});
  byId("job").hidden = !data;
  if (!data) return;
  // The epochs come first of the charts, since the loss takes their room if there are none.
  for (const part of [showHeader, showTiles, showEpochs, showLoss, showCurves, showSpeed, showTimes,
         showProcesses, showEvents, showSettings])
    part(data);
  show("footer", `${embedded ? "Written by Kilter at" : "Last heard at"} ${clock(data.time)}`);
}

function accept(fresh) {
  const none = {step: 0, totals: {}, loss: [], speed: [], epochs: [], events: []};
  data = {...fresh, history: fresh.history ?? (fresh.history_error ? none : data?.history ?? none)};
}

async function ask() {
  const token = sessionStorage.getItem("kilter-token");
  const reply = await fetch(`page.json?have=${data?.version ?? ""}`,
    {headers: token ? {Authorization: `Bearer ${token}`} : {}, signal: AbortSignal.timeout(10000)});
  byId("login").hidden = reply.status !== 401;
  view.offline = reply.ok || reply.status === 401 ? "" : await reply.text();
  if (reply.ok) accept(await reply.json());
  if (reply.status !== 401) return;
  data = null;
  show("refusal", token && "That is not this job's token.");
}

async function poll() {
  clearTimeout(poll.timer);
  await ask().catch(() => {
    if (!data)
      view.offline = "The job does not answer";
    else if (!isOver(data.status))
      view.offline = `The job has not answered since ${clock(data.time)}`;
  });
  clearTimeout(poll.timer);
  poll.timer = setTimeout(poll, document.hidden ? 10000 : 1000);
  render();
}

byId("login").onsubmit = event => {
  event.preventDefault();
  sessionStorage.setItem("kilter-token", byId("token").value.trim().replace(/[^!-~]/g, "?"));
  poll();
};
addEventListener("resize", render);
if (embedded) {
  accept(JSON.parse(embedded.textContent));
  render();
} else {
  // The link of `kilter page` carries the token, which must not stay in the address bar.
  const linked = new URLSearchParams(location.hash.slice(1)).get("token");
  if (linked) {
    sessionStorage.setItem("kilter-token", linked.replace(/[^!-~]/g, "?"));
    history.replaceState(null, "", location.pathname);
  }
  document.addEventListener("visibilitychange", () => document.hidden || poll());
  poll();
}
