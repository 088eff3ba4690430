// Elements, the two plots and the timeline. The page's own script follows this one.

// fill takes strings as text, never as markup. Children that are false or empty are left out.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(child => child || child === 0).map(child => child instanceof Node ? child : legible(child)));
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// legible keeps control characters from hiding text, or from turning it around.
const legible = text => String(text).replace(/(?!\n)[\p{Cc}\p{Cf}]/gu, "\ufffd");
const empty = text => html("p", {class: "empty"}, text);
const figure = number => number.toLocaleString("en", {maximumFractionDigits: number < 100 ? 1 : 0});
const clock = time => new Date(time).toLocaleTimeString("en-GB");

function duration(seconds) {
  const units = [[31557600, "y"], [86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.round(Math.max(seconds, 0) / size)} ${unit}`;
}

// plot draws the axes, and has draw fill them. Each point has a rate for every series.
function plot(box, report, series, draw) {
  if (report.samples.length < 2) return empty("Collecting the first samples…");
  const step = report.sample_seconds, end = Date.parse(report.samples.at(-1).time);
  const history = report.samples.map(sample => ({
    time: sample.time, age: (end - Date.parse(sample.time)) / 1000, rates: Object.values(series).map(key => sample[key] / step),
  }));
  const span = [60, 120, 240].find(seconds => seconds >= history[0].age - 2 * step) ?? 600;
  const points = history.filter(point => point.age < span + step / 2);
  const peak = Math.max(...points.map(point => point.rates.reduce((a, b) => a + b)));
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(peak, 1)));
  const top = magnitude * [1, 2, 3, 4, 6, 8, 10].find(factor => factor * magnitude >= peak);
  const width = box.clientWidth, height = box.clientHeight, left = 10 + 7 * Math.max(figure(top).length, 3), floor = height - 20;
  const x = age => width - (width - left) * Math.min(age / span, 1), y = rate => floor - (floor - 6) * rate / top;
  const ago = seconds => seconds % 60 ? `${seconds} s ago` : `${seconds / 60} min ago`;
  return svg("svg", {width, height, role: "img", "aria-label": `At most ${figure(peak)} per second since ${ago(span)}`},
    [0, top / 2, top].flatMap(rate => [
      svg("line", {class: "grid", x1: left, x2: width, y1: y(rate), y2: y(rate)}),
      svg("text", {x: left - 8, y: y(rate) + 4, "text-anchor": "end"}, figure(rate)),
    ]),
    [[span, "start"], [span / 2, "middle"], [0, "end"]].map(([age, anchor]) =>
      svg("text", {x: x(age), y: height - 3, "text-anchor": anchor}, age ? ago(age) : "now")),
    peak === 0 && svg("text", {x: x(span / 2), y: y(top / 4) + 4, "text-anchor": "middle"}, "None in this time"),
    draw(points, x, y, step),
    points.map(point => svg("rect", {class: "probe", x: x(point.age + step), y: 0, width: x(point.age) - x(point.age + step), height: floor},
      svg("title", {}, `${clock(point.time)}: ${Object.keys(series).map((name, i) => `${figure(point.rates[i])} ${name}`).join(", ")} per second`))));
}

function requestPlot(box, report) {
  return plot(box, report, {requests: "requests"}, (points, x, y) => {
    const line = points.map(point => `${x(point.age)},${y(point.rates[0])}`).join(" ");
    return [
      svg("polygon", {class: "area", points: `${x(points[0].age)},${y(0)} ${line} ${x(0)},${y(0)}`}),
      svg("polyline", {class: "line", points: line}),
    ];
  });
}

function errorPlot(box, report) {
  return plot(box, report, {"4xx": "client_errors", "5xx": "server_errors"}, (points, x, y, step) => points.flatMap(point => {
    const [client, server] = point.rates, room = x(point.age) - x(point.age + step);
    const bar = (kind, from, to) => to > from &&
      svg("rect", {class: kind, x: x(point.age + step) + room * 0.15, width: room * 0.7, y: y(to), height: y(from) - y(to)});
    return [bar("server", 0, server), bar("client", server, server + client)];
  }));
}

// The timeline is logarithmic on both sides of now, so that a token's minutes and a CA's years can share it.
const timelineTicks = [[-86400, "−1 d"], [-3600, "−1 h"], [3600, "1 h"], [86400, "1 d"], [2592000, "30 d"]];

function timelinePlace(seconds) {
  const stretch = s => Math.sign(s) * Math.log1p(Math.abs(s) / 10);
  const first = stretch(-30 * 86400), last = stretch(2 * 31557600);
  return 100 * Math.min(Math.max((stretch(seconds) - first) / (last - first), 0), 1);
}

function placed(element, from, to) {
  element.style.left = `${timelinePlace(from)}%`;
  if (to !== undefined) element.style.width = `${timelinePlace(to) - timelinePlace(from)}%`;
  return element;
}

function timelineScale() {
  return html("div", {class: "scale", "aria-hidden": true}, [...timelineTicks, [0, "now"]].map(([at, label]) => placed(html("span", {}, label), at)));
}

// timeline takes seconds from now. end is Infinity for what does not expire.
function timeline(start, end) {
  const mark = (kind, from, to) => placed(html("i", {class: kind}), from, to);
  return html("div", {class: "timeline", "aria-hidden": true},
    timelineTicks.map(([at]) => mark("tick", at)),
    start < end && mark("past", start, Math.min(end, 0)),
    end > 0 && mark(end === Infinity ? "future endless" : "future", 0, end),
    mark("now", 0));
}

