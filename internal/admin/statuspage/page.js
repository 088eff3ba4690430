const pollInterval = 2000, patience = 5000, rowsAtFirst = 8;
const byID = id => document.getElementById(id);

// In order of urgency. Each has a shape and a word as well as a colour.
const conditions = {
  failing: ["Failing", "M3.5 3.5l7 7m0-7-7 7"],
  degraded: ["Degraded", "M7 2.5v5.5m0 3.4v.1"],
  waiting: ["Waiting", "M7 1.5a5.5 5.5 0 1 0 .01 0M7 4.5V7l1.5 1.5"],
  ok: ["OK", "M2.5 7.5l3 3 6-7"],
  idle: ["Idle", "M3.5 7h7"],
};
const states = {
  PRE_INITIALIZING: ["waiting", "Starting"], INITIALIZING: ["waiting", "Starting"], LIVE: ["ok", "Ready"], DRAINING: ["degraded", "Draining"],
};

function badge(condition, word = conditions[condition][0]) {
  return html("span", {class: `badge ${condition}`},
    svg("svg", {viewBox: "0 0 14 14", "aria-hidden": true}, svg("path", {d: conditions[condition][1]})), word);
}

const problem = text => text && html("div", {class: "problem"}, text);
const small = text => text && html("small", {}, text);
const troubled = item => item.condition === "failing" || item.condition === "degraded";
const byUrgency = items => items.toSorted((a, b) => Object.keys(conditions).indexOf(a.condition) - Object.keys(conditions).indexOf(b.condition));
const stateColumn = {label: "State", kind: "state", cell: item => badge(item.condition)};

// report is the latest answer, and unfolded names the tables that show all of their rows.
let report;
const unfolded = new Set();
const fromNow = time => (Date.parse(time) - Date.parse(report.now)) / 1000;

// show leaves alone what has not changed, or what the reader has selected to copy.
function show(id, ...children) {
  const box = byID(id), next = fill(box.cloneNode(), {}, children), selection = getSelection();
  if (box.isEqualNode(next) || !selection.isCollapsed && box.contains(selection.anchorNode)) return;
  const hadFocus = box.contains(document.activeElement);
  box.replaceChildren(...next.childNodes);
  if (hadFocus) box.querySelector("button")?.focus({preventScroll: true});
}

function table(name, items, whenEmpty, columns) {
  if (items.length === 0) return [empty(whenEmpty)];
  const all = unfolded.has(name);
  const fold = html("button", {type: "button"}, all ? "Show fewer" : `Show all ${items.length}`);
  fold.addEventListener("click", () => {
    if (!unfolded.delete(name)) unfolded.add(name);
    render();
  });
  return [
    html("table", {},
      html("thead", {}, html("tr", {}, columns.map(column =>
        html("th", {scope: "col", class: column.kind ?? "", "aria-label": column.label}, column.heading ?? column.label)))),
      html("tbody", {}, items.slice(0, all ? undefined : rowsAtFirst).map(item => html("tr", {class: item.condition ?? ""}, columns.map(column =>
        html("td", {class: column.kind ?? "", "data-label": column.label}, html("div", {}, column.cell(item)))))))),
    items.length > rowsAtFirst && fold,
  ];
}

function lifetime(secret) {
  const end = secret.expires ? fromNow(secret.expires) : Infinity, expired = end <= 0;
  if (!secret.since || secret.condition === "failing" && !expired) {
    return small(secret.since ? `No value for ${duration(-fromNow(secret.since))}` : "No value yet");
  }
  const start = fromNow(secret.since);
  const ending = end === Infinity ? "no stated expiry" : expired ? `expired ${duration(-end)} ago` : `expires in ${duration(end)}`;
  return [timeline(start, end), html("div", {class: "span", title: secret.expires ?? ""}, html("small", {}, start < end && `held for ${duration(-start)}`), small(ending))];
}

function secrets() {
  const end = secret => secret.expires ? fromNow(secret.expires) : Number.MAX_VALUE;
  return table("secrets", byUrgency(report.secrets.toSorted((a, b) => end(a) - end(b))), "No secret is configured.", [
    stateColumn,
    {label: "Name", cell: s => [html("b", {}, s.name), small(s.kind)]},
    {label: "Source", cell: s => [s.source, problem(s.error)]},
    {label: "Lifetime", kind: "lifetime", heading: timelineScale(), cell: lifetime},
  ]);
}

function refusals() {
  return table("refusals", report.refusals, "Nothing has been refused since the proxy started.", [
    {label: "Time", kind: "time", cell: r => [html("time", {datetime: r.time, title: r.time}, clock(r.time)), r.count > 1 && small(`${figure(r.count)} times`)]},
    {label: "Caller", kind: "caller", cell: r => r.caller || "–"},
    {label: "Request", cell: r => [html("b", {}, r.destination), html("small", {}, html("code", {}, `${r.method} ${r.path}`))]},
    {label: "Status", kind: "status", cell: r => r.grpc_status ? `gRPC ${r.grpc_status}` : r.status},
    {label: "Reason", kind: "lifetime", cell: r => [html("code", {}, r.reason), small(r.detail)]},
  ]);
}

function upstreams() {
  const count = (label, key) => ({label, kind: "number", cell: u => figure(u[key])});
  return table("upstreams", byUrgency(report.upstreams), "No upstream is configured.", [
    stateColumn,
    {label: "Name", cell: u => [html("b", {}, u.name), problem(u.unhealthy?.join("\n"))]},
    {label: "Healthy", kind: "number", cell: u => u.endpoints ? `${u.healthy} of ${u.endpoints}` : "no endpoints"},
    count("Connections", "open_connections"), count("Requests", "requests"), count("Errors", "errors"), count("Failed to connect", "connect_failures"),
  ]);
}

function keySets() {
  const keys = k => k.key_ids.length === 0 ? "No keys" : `${k.key_ids.length > 1 ? "Keys" : "Key"} ${k.key_ids.map(id => id || "without an ID").join(", ")}`;
  const dates = k => !k.fetched ? "" : ` · fetched ${duration(-fromNow(k.fetched))} ago` +
    (fromNow(k.stale) > 0 ? ` · usable for ${duration(fromNow(k.stale))}` : " · too old to use");
  return table("key-sets", byUrgency(report.key_sets), "None. No JWTs are verified.", [
    stateColumn,
    {label: "Source", cell: k => [html("b", {}, k.source), small(k.condition === "idle" ? "Not fetched yet" : keys(k) + dates(k)), problem(k.error)]},
  ]);
}

function controlPlane() {
  const word = s => s.rejection ? "Rejected" : !s.connected && s.condition === "degraded" ? "Offline" : undefined;
  return [
    ...report.lockouts.map(text => html("div", {class: "failing"}, problem(`Locked out: ${text}`))),
    ...table("control-plane", byUrgency(report.subscriptions), "None. All configuration is local.", [
      {...stateColumn, cell: s => badge(s.condition, word(s))},
      {label: "Subscription", cell: s => [
        html("b", {}, s.type), " ", s.names.join(", "), small(s.source + (s.version && ` · version ${s.version}`)),
        problem(!s.connected && ["Not connected", s.obstacle].filter(Boolean).join(": ")),
        problem(s.rejection && `NACK of version “${s.rejected_version}”: ${s.rejection}`),
      ]},
    ]),
  ];
}

function tiles() {
  const tile = (label, value, note) => html("div", {class: "tile"}, small(label), html("b", {}, value), small(note));
  const recent = report.samples.slice(-60 / report.sample_seconds), sum = key => recent.reduce((total, sample) => total + sample[key], 0);
  const errors = sum("client_errors") + sum("server_errors");
  const next = report.secrets.filter(s => fromNow(s.expires) > 0).sort((a, b) => fromNow(a.expires) - fromNow(b.expires))[0];
  const trouble = Object.entries({secret: report.secrets, upstream: report.upstreams, "key set": report.key_sets, subscription: report.subscriptions})
    .map(([noun, items]) => [noun, items.filter(troubled).length]).filter(([, count]) => count);
  return [
    tile("Requests per second", recent.length ? figure(sum("requests") / (recent.length * report.sample_seconds)) : "–",
      sum("requests") ? `${figure(Math.min(100 * errors / sum("requests"), 100))}% errors in the last minute` : "none in the last minute"),
    tile("Refused", figure(report.refusals_total), report.refusals.length ? `latest ${duration(-fromNow(report.refusals[0].time))} ago` : "since the start"),
    tile("Next expiry", next ? duration(fromNow(next.expires)) : "–", next ? next.name : "no secret states one"),
    tile("Needs attention", trouble.reduce((total, [, count]) => total + count, 0),
      trouble.map(([noun, count]) => `${count} ${noun}${count > 1 ? "s" : ""}`).join(", ") || "nothing is failing"),
  ];
}

function showState(condition, word) {
  show("state", badge(condition, word));
  document.title = `${word} · Sendling`;
}

function render() {
  document.querySelector("main").hidden = false;
  show("about", `up for ${duration(-fromNow(report.started))}`);
  byID("waiting").hidden = report.waiting.length === 0;
  show("waiting", html("h2", {}, report.state.endsWith("INITIALIZING") ? "Not ready. Waiting for:" : "Still missing:"),
    html("ul", {}, report.waiting.map(text => html("li", {}, text))));
  show("tiles", tiles());
  show("request-plot", requestPlot(byID("request-plot"), report));
  show("error-plot", errorPlot(byID("error-plot"), report));
  show("secrets", secrets());
  show("refusals", refusals());
  show("upstreams", upstreams());
  show("key-sets", keySets());
  show("control-plane", controlPlane());
}

async function fetchReport() {
  try {
    const url = location.origin + location.pathname.replace(/\/+(status\/*)?$/, "") + "/status.json";
    const response = await fetch(url, {cache: "no-store", signal: AbortSignal.timeout(patience)});
    return response.ok ? await response.json() : undefined;
  } catch {
    return undefined;
  }
}

async function poll() {
  const answer = await fetchReport();
  setTimeout(poll, pollInterval);
  byID("silence").hidden = Boolean(answer);
  document.querySelector("main").classList.toggle("stale", !answer);
  if (answer) {
    report = answer;
    showState(...states[report.state]);
    render();
  } else {
    showState("failing", "No answer");
    show("silence", "The proxy is not answering. ", report && `What you see is from ${clock(report.now)}. `, "This page keeps trying.");
  }
}

addEventListener("resize", () => report && render());
poll();
